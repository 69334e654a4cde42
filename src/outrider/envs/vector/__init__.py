"""Vector environments, one for each backend."""
