"""Policies, and their evaluation on whole episodes."""
