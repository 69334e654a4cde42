"""Cooperative multi-agent reinforcement learning with a shared reward."""

from outrider.teams.training import MultiAgentPolicy, icql

__all__ = ["MultiAgentPolicy", "icql"]
