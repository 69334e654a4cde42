"""Observation encoders, layers, action distributions and policy models."""
