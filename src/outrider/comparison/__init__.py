"""Comparison of methods across environments and seeds. Importing it does not import JAX."""
