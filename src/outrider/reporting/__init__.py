"""HTML reports of runs, searches and comparisons: charts, diagnostics and animations."""
