"""A receding-horizon iLQR controller that learns its dynamics model from its own episodes."""

import functools
from dataclasses import replace
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.spaces import Box
from jax import Array

from outrider.core.compilation import jit
from outrider.core.deadline import DeadlineExceeded
from outrider.core.errors import OutriderError
from outrider.core.pytrees import tree_take
from outrider.core.spaces import ArraySpec, make_action_fields
from outrider.core.validation import (
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    parse_finite_array,
)
from outrider.planning.dynamics import DynamicsConfig, GaussianProcessDynamics
from outrider.planning.ilqr import CostFunction, Plan, optimize_plan, simulate_plan
from outrider.storage.checkpoint import CheckpointReader


class ILQRConfig(DynamicsConfig):
    """Settings of `curious_ilqr`, in addition to those of `DynamicsConfig`.

    Attributes:
        horizon: Steps per plan, and maximum steps per training episode.
        follow: Fraction of a plan that is executed before replanning.
        episodes: Training episodes after the initial random-action episode.
        curiosity: Weight of the model's variance, per unit of cost. 0 is standard iLQR.
        noise: Standard deviation of the training action noise, as a fraction of half the action
            range.
        iterations: iLQR iterations per optimization.
        attempts: Optimizations per replanning. One starts from the previous plan, and the others
            from the lowest-cost random plans.
        samples_per_attempt: Random plans that are sampled for each one that is optimized.
        line_search_step_sizes: The step sizes that each iLQR iteration tries.
        capacity: Maximum number of transitions in the Gaussian process.
        seed: Random seed.
    """

    horizon: PositiveInt = 50
    follow: Fraction = 0.3
    episodes: PositiveInt = 10
    curiosity: NonNegativeFloat = 0.05
    noise: NonNegativeFloat = 0.0
    iterations: PositiveInt = 20
    attempts: PositiveInt = 3
    samples_per_attempt: PositiveInt = 32
    line_search_step_sizes: tuple[PositiveFloat, ...] = (1, 0.5, 0.25, 0.1, 0.03, 0.01)
    capacity: PositiveInt = 512
    seed: NonNegativeInt = 0

    def __check_init__(self) -> None:
        if not self.line_search_step_sizes:
            raise OutriderError("line_search_step_sizes must have at least one entry.")


class ILQRController:
    """A receding-horizon controller: plans `horizon` steps, executes some with feedback, replans.

    Attributes:
        observations: One array [steps + 1, observation_size] per training episode.
        actions: One array [steps, *action_shape] per training episode.
        costs: The total cost of each training episode.
    """

    _plan: Plan

    def __init__(
        self, env: gymnasium.Env[Any, Any], cost: CostFunction, config: ILQRConfig
    ) -> None:
        observation_space, action_space = env.observation_space, env.action_space
        if not isinstance(observation_space, Box) or len(observation_space.shape) != 1:
            raise OutriderError(
                f"iLQR requires a 1D Box observation space, got {observation_space}."
            )
        self._action_spec, *other_specs = make_action_fields(action_space)
        if other_specs or self._action_spec.path or self._action_spec.kind != "continuous":
            raise OutriderError(f"iLQR requires continuous actions in one Box, got {action_space}.")
        self._observation_size, self._cost, self._config = observation_space.shape[0], cost, config
        _check_cost_function(cost, self._observation_size, self._action_spec)
        self._optimize = _make_planner(
            cost,
            self._action_spec,
            config.iterations,
            config.samples_per_attempt,
            config.line_search_step_sizes,
        )
        self._rng = np.random.default_rng(config.seed)
        self._model: GaussianProcessDynamics | None = None
        self._initial_plan = self._sample_random_plan()
        self.observations: list[np.ndarray] = []
        self.actions: list[np.ndarray] = []
        self.costs: list[float] = []
        self.reset()

    def reset(self) -> None:
        """Reset the step counter. Call this at the start of each episode."""
        self._elapsed_steps = 0

    def __call__(self, observation: Any) -> np.ndarray:
        """Return the action [*action_shape] for `observation` [observation_size]."""
        return self._compute_action(observation, 0.0)

    def practise(self, env: gymnasium.Env[Any, Any], seed: int) -> None:
        """Run one training episode of at most `horizon` steps, and refit the model to all episodes.

        Args:
            env: The environment to run.
            seed: The seed of `env.reset`.
        """
        rng_state, initial_plan = self._rng.bit_generator.state, self._initial_plan
        self.reset()
        try:
            observations, actions = self._run_episode(env, seed)
        except DeadlineExceeded:  # revert, so that a resumed run repeats this episode exactly
            self._rng.bit_generator.state, self._initial_plan = rng_state, initial_plan
            raise
        finally:
            self.reset()
        self._add_episode(observations, actions)
        self._fit_model()

    def _run_episode(
        self, env: gymnasium.Env[Any, Any], seed: int
    ) -> tuple[np.ndarray, np.ndarray]:
        observations, actions = [np.array(env.reset(seed=seed)[0])], []
        for _ in range(self._config.horizon):
            actions.append(self._compute_action(observations[-1], self._config.noise))
            observation, _, terminated, truncated, _ = env.step(actions[-1])
            observations.append(np.array(observation))
            if terminated or truncated:
                break
        return parse_finite_array("An observation", observations), np.array(actions)

    def _add_episode(self, observations: Any, actions: Any) -> None:
        self.observations.append(observations)
        self.actions.append(actions)
        self.costs.append(float(jax.vmap(self._cost)(observations[:-1], actions).sum()))

    def _fit_model(self) -> None:
        low, high = self._action_spec.flat_bounds
        actions, config = np.concatenate(self.actions), self._config
        normalized_actions = (
            2 * (actions.reshape(len(actions), -1) - low) / np.maximum(high - low, 1e-30) - 1
        )
        observations = np.vstack([episode[:-1] for episode in self.observations])
        inputs = np.hstack([observations, normalized_actions])
        deltas = np.vstack([np.diff(episode, axis=0) for episode in self.observations])
        capacity = min(config.capacity, config.horizon * (config.episodes + 1))
        self._model = jax.device_put(GaussianProcessDynamics.fit(inputs, deltas, capacity, config))

    def get_state(self) -> tuple[Any, dict[str, Any]]:
        """Return the arrays and JSON values of a checkpoint. The model is refitted on loading."""
        episodes = [*zip(self.observations, self.actions, strict=True)]
        arrays = {"episodes": episodes, "initial_plan": self._initial_plan}
        return arrays, {"costs": self.costs, "rng": self._rng.bit_generator.state}

    def load_state(self, reader: CheckpointReader, header: dict[str, Any]) -> None:
        """Load the results of `get_state` into a new controller, and recompute `costs`."""
        episode_count = len(header["costs"])
        for observations, actions in reader.read_arrays("episodes", [(0, 0)] * episode_count):
            self._add_episode(observations, actions)
        self._initial_plan = reader.read_arrays("initial_plan", self._initial_plan)
        self._rng.bit_generator.state = header["rng"]
        if episode_count:
            # A smaller `episodes` would otherwise reduce the model's capacity.
            episodes = max(self._config.episodes, episode_count - 1)
            self._config = replace(self._config, episodes=episodes)
            self._fit_model()

    def _compute_action(self, observation: Any, noise_std: float) -> np.ndarray:
        current_observation = parse_finite_array(
            "An observation", observation, self._observation_size
        )
        config = self._config
        replan_interval = max(1, round(config.follow * config.horizon))
        elapsed_steps, plan_index = self._elapsed_steps, self._elapsed_steps % replan_interval
        self._elapsed_steps += 1
        if self._model is None:
            action = self._initial_plan.actions[elapsed_steps % config.horizon]
        else:
            if elapsed_steps == 0:
                self._replan(current_observation, self._initial_plan)
                self._initial_plan = self._plan
            elif plan_index == 0:
                self._replan(current_observation, self._shift_plan(replan_interval))
            planned_observations, actions, gains, _ = self._plan
            deviation = current_observation - planned_observations[plan_index]
            action = actions[plan_index] + gains[plan_index] @ deviation
        action = (action + noise_std * self._rng.standard_normal(action.shape)).clip(-1, 1)
        return np.asarray(_to_env_action(self._action_spec, action), self._action_spec.dtype)

    def _replan(self, observation: np.ndarray, initial_plan: Plan) -> None:
        sample_count = self._config.samples_per_attempt * (self._config.attempts - 1)
        candidates = [initial_plan, *(self._sample_random_plan() for _ in range(sample_count))]
        stacked_candidates = Plan(
            *(np.array(arrays, np.float32) for arrays in zip(*candidates, strict=True))  # type: ignore[arg-type]
        )
        curiosity = np.float32(self._config.curiosity)
        plan = self._optimize(
            self._model, observation.astype(np.float32), stacked_candidates, curiosity
        )
        self._plan = jax.tree.map(np.asarray, plan)

    def _shift_plan(self, executed_steps: int) -> Plan:
        """Drop the first `executed_steps` of the plan, and pad it with the step at 0.9 * horizon.

        The final steps are not used as padding because they have no feedback gains.
        """
        horizon, plan = self._config.horizon, self._plan
        indices = np.minimum(np.arange(horizon + 1) + executed_steps, horizon * 9 // 10)
        return Plan(plan.observations[indices], *tree_take(plan[1:3], indices[:-1]), plan.cost)

    def _sample_random_plan(self) -> Plan:
        horizon = self._config.horizon
        shape = horizon, self._action_spec.size
        action_repeat = self._rng.integers(1, horizon // 4 + 2)
        repeated_actions = self._rng.normal(0, 1, shape).repeat(action_repeat, 0)[:horizon]
        actions = (repeated_actions + self._rng.normal(0, 0.3, shape)).clip(-1, 1)
        observations = np.zeros((horizon + 1, self._observation_size))
        arrays: Any = observations, actions, np.zeros((*shape, self._observation_size)), 0.0
        return Plan(*arrays)


def _to_env_action(action_spec: ArraySpec, action: Any) -> Any:
    low, high = action_spec.flat_bounds
    return (action * ((high - low) / 2) + (high + low) / 2).reshape(action_spec.shape)


def _check_cost_function(cost: CostFunction, observation_size: int, action_spec: ArraySpec) -> None:
    try:
        result = jax.eval_shape(
            cost, np.zeros(observation_size, np.float32), np.zeros(action_spec.shape, np.float32)
        )
    except (TypeError, jax.errors.JAXIndexError) as error:
        raise OutriderError(
            "cost must be a function of (observation, action) that is written with jax.numpy, "
            f"because it is differentiated. Calling it raised: {str(error).splitlines()[0]}"
        ) from None
    if getattr(result, "shape", None) != () or result.dtype.kind != "f":
        raise OutriderError(f"cost must return a floating-point scalar, got {result}.")


@functools.lru_cache(4)
def _make_planner(
    cost: CostFunction,
    action_spec: ArraySpec,
    iterations: int,
    samples_per_attempt: int,
    step_sizes: tuple[float, ...],
) -> Any:
    def compute_cost(observation: Array, action: Array) -> Array:
        return cost(observation, _to_env_action(action_spec, action))

    def compute_plan(
        model: GaussianProcessDynamics,
        initial_observation: Array,
        candidates: Plan,
        curiosity: Array,
    ) -> Plan:
        simulate = functools.partial(simulate_plan, model, compute_cost, initial_observation)
        candidates = jax.vmap(simulate)(candidates)
        ranking = candidates.cost.at[0].set(-np.inf).argsort()  # the previous plan is always first
        attempt_count = 1 + (len(ranking) - 1) // samples_per_attempt
        plans = jax.lax.map(
            lambda plan: optimize_plan(
                model, compute_cost, plan, curiosity, iterations, step_sizes
            ),
            tree_take(candidates, ranking[:attempt_count]),
        )
        best_plan: Plan = tree_take(plans, plans.cost.argmin())
        return best_plan

    return jit(compute_plan)
