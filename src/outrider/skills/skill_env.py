"""A vector environment without reward, whose observations include a random skill per episode."""

from dataclasses import replace

import numpy as np

from outrider.core.spaces import ArraySpec, EnvironmentSpec
from outrider.core.types import Action, Observation, Rollout, StepResult
from outrider.envs.vector.base import VectorEnv
from outrider.skills.discriminator import SKILL_KEY


class SkillSpec:
    """Nests observations under "observation", and adds the skill index under "skill"."""

    def __init__(self, spec: EnvironmentSpec, skill_count: int) -> None:
        nested_fields = [
            replace(field, path=("observation", *field.path)) for field in spec.observations
        ]
        skill_field = ArraySpec((SKILL_KEY,), (), "int64", (0,), (skill_count - 1,), "discrete")
        self.spec = replace(spec, observations=(*nested_fields, skill_field))
        self.skill_count = skill_count
        self._nested_names = {
            old.name: new.name for old, new in zip(spec.observations, nested_fields, strict=True)
        }

    def __call__(self, observation: Observation, skill: np.ndarray) -> Observation:
        nested = {self._nested_names.get(name, name): x for name, x in observation.items()}
        return nested | {SKILL_KEY: skill}

    def convert_rollout(self, rollout: Rollout) -> Rollout:
        timestep, result, skill = rollout.percept, rollout.outcome, 0 * rollout.percept.first
        return rollout._replace(
            percept=timestep._replace(observation=self(timestep.observation, skill)),
            outcome=result._replace(observation=self(result.observation, skill), reward=skill),
        )


class SkillVectorEnv(VectorEnv):
    def __init__(
        self, envs: VectorEnv, skill_spec: SkillSpec, num_envs: int, episode_length: int
    ) -> None:
        self._envs, self._skill_spec, self._episode_length = envs, skill_spec, episode_length
        self._skills, self._elapsed_steps = np.zeros((2, num_envs), np.int32)
        self._should_keep_skills = False

    def restore_skills(self, skills: np.ndarray) -> None:
        """Make the next `reset` use `skills` [num_envs], to replay a checkpoint's episodes.

        An episode's seed does not determine its skill, which is sampled from all seeds of a reset.
        """
        self._skills[:], self._should_keep_skills = skills, True

    def skip_episodes(self, episode_counts: np.ndarray) -> None:
        self._envs.skip_episodes(episode_counts)

    def reset(self, env_indices: np.ndarray, seeds: np.ndarray) -> Observation:
        if not self._should_keep_skills:
            rng, skill_count = np.random.default_rng(seeds), self._skill_spec.skill_count
            self._skills[env_indices] = rng.integers(skill_count, size=len(env_indices))
        self._elapsed_steps[env_indices], self._should_keep_skills = 0, False
        return self._skill_spec(self._envs.reset(env_indices, seeds), self._skills[env_indices])

    def step(self, env_indices: np.ndarray, action: Action) -> StepResult:
        result = self._envs.step(env_indices, action)
        self._elapsed_steps[env_indices] += 1
        # Terminate rather than truncate: no reward follows, so the value must not bootstrap.
        return result._replace(
            observation=self._skill_spec(result.observation, self._skills[env_indices]),
            reward=0 * result.reward,
            terminated=result.done | (self._elapsed_steps[env_indices] >= self._episode_length),
        )

    def close(self) -> None:
        self._envs.close()
