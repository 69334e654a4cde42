"""Rollout collection and agent updates."""
