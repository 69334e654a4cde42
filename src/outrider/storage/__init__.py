"""The stored format: array files, run directories and migrations."""
