"""Unsupervised skill discovery and learning from play data."""

from outrider.skills.hype import hype
from outrider.skills.journey import SkillDiscoveryResult, journey
from outrider.skills.latent_plans import PlayPolicy, play_lmp
from outrider.skills.skill_chain import SkillChain

__all__ = ["PlayPolicy", "SkillChain", "SkillDiscoveryResult", "hype", "journey", "play_lmp"]
