"""Orchestration of a run: setup, the training loop, budgets and results."""
