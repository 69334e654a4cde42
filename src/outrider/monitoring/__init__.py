"""Metrics logs and state-visit histograms."""
