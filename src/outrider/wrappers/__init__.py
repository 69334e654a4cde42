"""Bonus wrappers for other RL libraries. Import `sb3` separately: it needs Stable-Baselines3."""

from outrider.wrappers.vector import AddBonus

__all__ = ["AddBonus"]
