"""Agents: the order in which rewards are computed, transitions stored and learners updated."""
