"""Conversion of a search trajectory into a demonstration for imitation learning."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from outrider.core.interfaces import Component
from outrider.core.spaces import EnvironmentSpec
from outrider.core.types import ACTION_MASK_KEY, Action, Observation
from outrider.core.validation import NonNegativeInt, PositiveInt
from outrider.envs.vector.base import RestorePoint
from outrider.go_explore.action_replay import ReplayedEpisode, replay_actions
from outrider.go_explore.search import SearchEnvironment


class DemonstrationConfig(Component):
    """Settings of the conversion of a trajectory into a demonstration.

    Attributes:
        max_start_count: Maximum number of start states per demonstration, for the backward
            algorithm.
        reliability_retry_count: Repetitions of each action that estimate its reliability.
        max_alternative_actions: Number of actions that are tried in place of an unreliable one.
    """

    max_start_count: PositiveInt = 128
    reliability_retry_count: PositiveInt = 4
    max_alternative_actions: NonNegativeInt = 8


class Demonstration(NamedTuple):
    episode: ReplayedEpisode
    imitation_indices: list[int]  # the steps used for behavior cloning
    start_interval: int  # steps between consecutive start states
    target_actions: Action  # [steps, ...]: the action that reliably reaches each next cell
    action_reliability: np.ndarray  # [steps]: the fraction of retries in which it does

    @classmethod
    def from_actions(
        cls, config: DemonstrationConfig, environment: SearchEnvironment, seed: int, actions: Action
    ) -> Demonstration:
        """Build a demonstration by replaying `actions`, at 1 environment step per action."""
        start_interval = -(-len(actions.discrete) // config.max_start_count)
        snapshot_interval = (
            start_interval if environment.restore_capability.restore_method == "snapshots" else 0
        )
        episode = replay_actions(
            environment.envs,
            environment.spec,
            seed,
            actions,
            should_record_observations=True,
            snapshot_interval=snapshot_interval,
        )
        states = [
            _hash_observation(environment.spec, observation, should_ignore_time=True)
            for observation in episode.observations
        ]
        imitation_indices = find_loop_free_indices(states, episode.rewards)
        return cls(
            episode, imitation_indices, start_interval, episode.actions, np.ones(len(states))
        )

    def remove_loops(
        self, config: DemonstrationConfig, environment: SearchEnvironment
    ) -> tuple[Demonstration, int]:
        """Replay without the loops, and keep the result if it ends alike with no lower score.

        Returns the demonstration and the environment steps used.
        """
        old_episode = self.episode
        if len(self.imitation_indices) == len(old_episode.rewards):
            return self, 0
        demonstration = Demonstration.from_actions(
            config,
            environment,
            old_episode.seed,
            Action(*(array[self.imitation_indices] for array in old_episode.actions)),
        )
        new_episode = demonstration.episode
        has_same_ending = (
            new_episode.is_success == old_episode.is_success
            and new_episode.terminated == old_episode.terminated
        )
        step_count = len(new_episode.rewards)  # 0 if the first action is masked
        is_acceptable = step_count and has_same_ending and new_episode.score >= old_episode.score
        return demonstration if is_acceptable else self, step_count

    def estimate_action_reliability(
        self, config: DemonstrationConfig, environment: SearchEnvironment
    ) -> tuple[Demonstration, int]:
        """Repeat each imitated action from its snapshot with several noise seeds.

        A search retains favorable random outcomes, so a recorded action may be unreliable.
        `action_reliability[t]` is the fraction of retries that reach the recorded next cell. If it
        is at most 0.5, the first alternative action above 0.5 replaces `target_actions[t]`. Returns
        the demonstration and the environment steps used.
        """
        episode, envs, main_env = self.episode, environment.envs, np.zeros(1, int)
        if not environment.restore_capability.is_stochastic:
            return self._include_waiting_steps(environment.spec), 0
        if not episode.snapshots or environment.num_envs <= config.reliability_retry_count:
            return self, 0
        retry_envs = 1 + np.arange(config.reliability_retry_count)
        frame_clusters = environment.cell_encoder.create_frame_clusters()
        imitation_indices = set(self.imitation_indices)
        target_actions = Action(*map(np.copy, episode.actions))
        reliability = self.action_reliability.copy()
        retry_count = 0

        def step_and_encode(env_indices: np.ndarray, action: Action) -> np.ndarray:
            result = envs.step(
                env_indices, Action(*(array.repeat(len(env_indices), 0) for array in action))
            )
            return environment.cell_encoder(result.observation, frame_clusters).cell_keys

        envs.load(main_env, [RestorePoint(episode.seed, episode.snapshots[0])])
        for step, observation in enumerate(episode.observations):
            (snapshot,) = envs.save(main_env)
            recorded_action = Action(*(array[step, None] for array in episode.actions))
            next_cell_key = step_and_encode(main_env, recorded_action)
            if step not in imitation_indices:
                continue
            action_count = environment.spec.action_count  # 0 unless the space is a single Discrete
            allowed_actions = np.flatnonzero(
                observation.get(ACTION_MASK_KEY, np.ones(action_count))[:action_count]
            )
            alternatives = np.setdiff1d(allowed_actions, recorded_action.discrete)
            alternatives = alternatives[: config.max_alternative_actions].astype(np.int32)
            alternative_actions = [
                recorded_action._replace(discrete=alternative)
                for alternative in alternatives[:, None, None]
            ]
            for action in [recorded_action, *alternative_actions]:
                noise_seeds = range(retry_count, retry_count + config.reliability_retry_count)
                retry_count += config.reliability_retry_count
                points = [
                    RestorePoint(episode.seed, snapshot, noise_seed=seed) for seed in noise_seeds
                ]
                envs.load(retry_envs, points)
                match_fraction = np.mean(step_and_encode(retry_envs, action) == next_cell_key)
                if action is recorded_action or match_fraction > 0.5:
                    reliability[step] = match_fraction
                    target_actions.discrete[step] = action.discrete[0]
                if match_fraction > 0.5:
                    break
        demonstration = self._replace(target_actions=target_actions, action_reliability=reliability)
        step_count = len(reliability) + retry_count
        return demonstration._include_waiting_steps(environment.spec), step_count

    def _include_waiting_steps(self, spec: EnvironmentSpec) -> Demonstration:
        """Recompute `imitation_indices` with time features, if every action is reliable.

        Without randomness, a loop that could not be removed is a wait for a time-dependent event.
        """
        if self.action_reliability.min() < 1:
            return self
        states = [
            _hash_observation(spec, observation, should_ignore_time=False)
            for observation in self.episode.observations
        ]
        return self._replace(imitation_indices=find_loop_free_indices(states, self.episode.rewards))


def find_loop_free_indices(states: Sequence[Hashable], rewards: np.ndarray) -> list[int]:
    """Return the steps that remain if each state continues as at its last occurrence.

    A loop that contains a positive reward is kept. Loops are removed because a memoryless policy
    can imitate only 1 action per state.
    """
    reward_counts = np.concatenate([[0], np.cumsum(rewards > 0)]).tolist()
    last_visit = {(state, reward_counts[step]): step for step, state in enumerate(states)}
    kept_indices, step = [], 0
    while step < len(states):
        kept_indices.append(step := last_visit[states[step], reward_counts[step]])
        step += 1
    return kept_indices


def _hash_observation(
    spec: EnvironmentSpec, observation: Observation, should_ignore_time: bool
) -> int:
    rows = (
        field.drop_features(
            observation[field.name][None],
            field.nuisance_indices if should_ignore_time else field.noise_indices,
        )
        for field in spec.observations
    )
    return hash(tuple(row.tobytes() for row in rows))
