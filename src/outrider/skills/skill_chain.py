"""The skills that HyPE learns, and the policy that executes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from outrider.core.errors import OutriderError
from outrider.core.spaces import EnvironmentSpec
from outrider.core.validation import parse_finite_array
from outrider.envs.masks import find_mask, flatten_mask
from outrider.skills.hypotheses import ContactHypothesis
from outrider.skills.object_env import ObjectFunction, get_object_names, replace_masked_actions

_ACTIONS_CAUSE = "actions"


@dataclass(frozen=True)
class Skill:
    """A primitive action, or a linear policy over the cause's skills given the object's state."""

    object_index: int  # of the controlled object
    motion: np.ndarray  # target motion of the object; 0 means any velocity change
    action: int = 0
    hypothesis: ContactHypothesis | None = None  # None for a primitive action
    subskills: tuple[Skill, ...] = ()
    weights: Any = None  # [features, subskills] or [num_envs, features, subskills]
    mean_return: float = 0.0  # over one round; not measured for a primitive action

    def __call__(self, positions: np.ndarray, velocities: np.ndarray) -> np.ndarray:
        if self.hypothesis is None:
            return np.full(len(positions), self.action)
        cause_index, object_index, contact_radius, median_speed, *_ = self.hypothesis
        offset = np.tanh((positions[:, object_index] - positions[:, cause_index]) / contact_radius)
        velocity = np.tanh(velocities[:, object_index] / median_speed) / 4
        features = np.hstack([offset, velocity, np.full_like(offset[:, :1], 0.1)])
        skill_indices = (features[:, :, None] * self.weights).sum(1).argmax(-1)
        return select_skill_actions(self.subskills, skill_indices, positions, velocities)


class CausalLink(NamedTuple):
    """An edge of the causal chain.

    Attributes:
        cause: The name of the controlling object, or "actions".
        effect: The name of the controlled object.
        motions: The target motion [dimensions] of each of the link's skills.
    """

    cause: str
    effect: str
    motions: list[np.ndarray]


class SkillChain:
    """The discovered causal links and their skills. It is callable as a policy.

    Attributes:
        links: The links, in order of discovery.
        uncontrolled: The names of the objects that no link controls.
        steps: Environment steps used.
    """

    def __init__(
        self,
        skills: Sequence[Skill],
        spec: EnvironmentSpec,
        objects: ObjectFunction | None,
        steps: int,
    ) -> None:
        self._spec, self._object_function, self.steps = spec, objects, steps
        self._object_names = names = get_object_names(spec)
        self.links: list[CausalLink] = []
        self._skills: dict[tuple[str, int], Skill] = {}
        for object_index, link_skills in group_skills(skills).items():
            name, hypothesis = names[object_index], link_skills[0].hypothesis
            cause = names[hypothesis.cause_index] if hypothesis else _ACTIONS_CAUSE
            self.links.append(CausalLink(cause, name, [skill.motion for skill in link_skills]))
            self._skills |= {(name, index): skill for index, skill in enumerate(link_skills)}
        self.uncontrolled = [name for name in names if (name, 0) not in self._skills]
        learned_skills = (skill for skill in skills if skill.hypothesis)
        self._best_skill = max(learned_skills, key=lambda skill: skill.mean_return, default=None)
        self.reset()

    def reset(self) -> None:
        """Clear the previous positions. Call this at the start of each episode."""
        self._previous_positions: np.ndarray | None = None

    def __call__(
        self, observation: Any, info: Any = None, skill: tuple[str, int] | None = None
    ) -> int:
        """Return the discrete action of a skill.

        Args:
            observation: The environment's observation.
            info: The environment's info, for the `objects` function and action masks.
            skill: (object name, index into its link's `motions`). None selects the skill with the
                highest return.
        """
        if (selected_skill := self._skills.get(skill) if skill else self._best_skill) is None:
            problem = f"Unknown skill {skill!r}" if skill else "No skill was learned, so pass skill"
            raise OutriderError(f"{problem}. Available skills: {[*self._skills]}.")
        positions_by_name = (
            self._object_function(observation, info or {}) if self._object_function else observation
        )
        positions = parse_finite_array(
            "A position", [[np.ravel(positions_by_name[name]) for name in self._object_names]]
        )
        previous_positions, self._previous_positions = self._previous_positions, positions
        velocities = positions - (positions if previous_positions is None else previous_positions)
        actions = selected_skill(positions, velocities)
        if (mask := find_mask(observation, info or {})) is not None:
            actions = replace_masked_actions(actions, flatten_mask(self._spec, mask)[None])
        return int(actions[0] + self._spec.actions[0].low[0])


def group_skills(skills: Sequence[Skill]) -> dict[int, tuple[Skill, ...]]:
    """Map the index of each controlled object to its skills, in order of discovery."""
    groups: dict[int, tuple[Skill, ...]] = {}
    for skill in skills:
        groups[skill.object_index] = (*groups.get(skill.object_index, ()), skill)
    return groups


def select_skill_actions(
    skills: Sequence[Skill],
    skill_indices: np.ndarray,
    positions: np.ndarray,
    velocities: np.ndarray,
) -> np.ndarray:
    """Return the action of `skills[skill_indices[i]]` for each environment i."""
    actions = np.array([skill(positions, velocities) for skill in skills])
    return actions[skill_indices, range(len(skill_indices))]
