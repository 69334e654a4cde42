"""Outrider: exploration for reinforcement learning."""

import importlib
from typing import TYPE_CHECKING, Any

from outrider import tasks
from outrider.api import check, evaluate, export, load, report, resume, search, solve
from outrider.comparison.compare import compare
from outrider.comparison.results import Comparison
from outrider.core.errors import OutriderError
from outrider.envs.wrappers import Episode
from outrider.evaluation.episodes import EvaluationResult
from outrider.runner.env_check_result import Checkup
from outrider.runner.results import RunResult, SearchResult

if TYPE_CHECKING:
    from outrider.core.interfaces import Env
    from outrider.evaluation.policy import Policy

__version__ = "0.1.0"
__all__ = [
    "Checkup",
    "Comparison",
    "Env",
    "Episode",
    "EvaluationResult",
    "OutriderError",
    "Policy",
    "RunResult",
    "SearchResult",
    "check",
    "compare",
    "evaluate",
    "export",
    "load",
    "report",
    "resume",
    "search",
    "solve",
]

# Imported on first access, so that `import outrider` does not import JAX.
_LAZY_ATTRIBUTE_MODULES = {
    "Env": "outrider.core.interfaces",
    "Policy": "outrider.evaluation.policy",
}
_LAZY_SUBMODULES = (
    "bandits",
    "curricula",
    "parts",
    "planning",
    "programs",
    "skills",
    "teams",
    "transfer",
)

tasks.register_tasks()


def __getattr__(name: str) -> Any:
    if name in _LAZY_SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _LAZY_ATTRIBUTE_MODULES:
        raise AttributeError(f"module 'outrider' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_ATTRIBUTE_MODULES[name]), name)
