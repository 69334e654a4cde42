"""Measurements of an environment before training."""
