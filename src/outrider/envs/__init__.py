"""Construction, analysis and vectorization of environments."""
