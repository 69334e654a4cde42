"""Go-Explore: archive search with state restoration on the host, then robustification."""
