"""Learners: the update rules that train a policy from experience."""
