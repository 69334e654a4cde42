"""The registry of method names, and the builders that it refers to."""
