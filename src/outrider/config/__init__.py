"""Run configuration, and components as plain data."""
