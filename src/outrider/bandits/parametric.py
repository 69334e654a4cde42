"""Bayesian bandits with a fixed exploration level, or with a schedule tuned by simulation."""

import functools
from collections import deque
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.bandits.posteriors import BanditModel, BanditTransition
from outrider.bandits.selection_rules import ArmEstimate, ArmSelector, SelectionRule, select_arm
from outrider.core.compilation import jit
from outrider.core.prng import make_key
from outrider.core.types import ArrayLike
from outrider.core.validation import Discount, NonNegativeFloat, PositiveInt, check_value

_DEFAULT_MAX_HEIGHTS = {"epsilon": 1.0, "ucb": 0.999, "thompson": 2.0}


class Bandit:
    """Pulls each arm once, then selects arms by `rule` at a fixed exploration level.

    Args:
        model: The reward model: `Normal`, `Bernoulli` or `FiniteMDP`.
        rule: The arm selection rule: "thompson", "ucb" or "epsilon".
        level: For "epsilon", the probability of a random arm (default 0.1). For "ucb", the number
            of standard deviations added to each mean (default sqrt(2 ln t)). For "thompson", the
            factor on the posterior standard deviation (default 1).
        seed: The seed for arm selection.
    """

    def __init__(
        self,
        model: BanditModel,
        rule: SelectionRule = "thompson",
        level: float | None = None,
        *,
        seed: int = 0,
    ) -> None:
        check_value("model", model, BanditModel)
        self.model, self.step_count = model, 0
        self._selector, self._posterior = ArmSelector(rule, level, seed), model.init()
        self._update, self._estimate = _compile_model(model)

    def choose(self, context: Any = None) -> int:
        """Select the arm to pull.

        Args:
            context: A vector [features] for `Normal` with features, the state index for
                `FiniteMDP`, and otherwise None.

        Returns:
            The index of the arm.
        """
        return self._selector(self.estimate(context), self.step_count)

    def observe(self, arm: int, reward: float, context: Any = None, following: Any = None) -> None:
        """Update the posterior with one pull.

        Args:
            arm: The index of the pulled arm.
            reward: The observed reward.
            context: The context that was passed to `choose`.
            following: For `FiniteMDP`, the index of the next state.
        """
        transition = self.model.parse_transition(arm, reward, context, following)
        self._posterior = self._update(self._posterior, transition)
        self.step_count += 1

    def recommend(self, context: Any = None) -> int:
        """Return the pulled arm with the highest posterior mean for `context`."""
        mean, _, is_pulled = self.estimate(context)
        return int(np.where(is_pulled, mean, -np.inf).argmax())

    def estimate(self, context: Any = None) -> ArmEstimate:
        """Return each arm's posterior mean and standard deviation for `context`."""
        estimate = self._estimate(self._posterior, self.model.parse_context(context))
        return ArmEstimate(*map(np.asarray, estimate))


class ParameterizedExploration(Bandit):
    """A bandit whose exploration schedule is tuned by simulation (Clifton, Wu and Laber, 2019).

    It uses the schedule with the highest mean return over the remaining steps, in problems sampled
    from the posterior. Deviations from the paper: schedules are found by random search instead of
    Bayesian optimization, and simulations start from the current posterior instead of from step 0.

    Args:
        model: The reward model: `Normal`, `Bernoulli` or `FiniteMDP`.
        horizon: The total number of pulls.
        rule: The arm selection rule: "epsilon", "ucb" or "thompson".
        schedules: The number of candidate schedules per tuning.
        simulations: The number of simulated problems per candidate.
        tunings: The number of tunings over `horizon`.
        context_buffer_size: The number of recent contexts from which simulated ones are sampled.
        max_schedule_height: The upper bound of a candidate schedule's height. None selects 1 for
            "epsilon", 0.999 for "ucb" and 2 for "thompson". For "ucb" it must be below 1.
        seed: The seed for arm selection and tuning.
    """

    def __init__(
        self,
        model: BanditModel,
        horizon: int,
        rule: SelectionRule = "epsilon",
        *,
        schedules: int = 32,
        simulations: int = 128,
        tunings: int = 10,
        context_buffer_size: int = 128,
        max_schedule_height: float | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(model, rule, 0.0, seed=seed)
        counts = {"horizon": horizon, "schedules": schedules, "simulations": simulations}
        counts |= {"tunings": tunings, "context_buffer_size": context_buffer_size}
        for name, value in counts.items():
            check_value(name, value, PositiveInt)
        if max_schedule_height is None:
            max_schedule_height = _DEFAULT_MAX_HEIGHTS[rule]
        height_type = Discount if rule == "ucb" else NonNegativeFloat
        check_value("max_schedule_height", max_schedule_height, height_type)
        self._max_height, self._context_buffer_size = max_schedule_height, context_buffer_size
        self.horizon, self._tuning_interval = horizon, -(-horizon // tunings)
        self.schedule, self._next_tuning_step = np.zeros(3, np.float32), model.arms
        self._rng, self._schedule_count = np.random.default_rng([seed, 1]), schedules
        self._contexts: deque[Any] = deque(maxlen=context_buffer_size)
        self._evaluate_schedules = _make_schedule_evaluator(model, rule, simulations)

    def choose(self, context: Any = None) -> int:
        """Retune the schedule if a tuning is due, and select an arm as `Bandit.choose` does."""
        self._contexts.append(self.model.parse_context(context))
        remaining_steps = np.float32(self.horizon - self.step_count)
        if self._next_tuning_step <= self.step_count < self.horizon:
            self.schedule = self._tune_schedule(remaining_steps)
            self._next_tuning_step = self.step_count + self._tuning_interval
        level = compute_exploration_level(self._selector.rule, self.schedule, remaining_steps)
        self._selector.level = float(level)
        return super().choose(context)

    def _tune_schedule(self, remaining_steps: np.float32) -> ArrayLike:
        """Return the random candidate schedule with the highest simulated return."""
        low = 0, 1, 0.5 / self.horizon
        high = self._max_height, float(remaining_steps), 125 / self.horizon
        schedules = self._rng.uniform(low, high, (self._schedule_count, 3)).astype(np.float32)
        schedules[0, 0] = 0  # always include the greedy schedule
        context = self._contexts[-1]
        contexts = np.resize(self._contexts, (self._context_buffer_size, *context.shape))
        seed = self._rng.integers(2**32, dtype=np.uint32)
        mean_returns = self._evaluate_schedules(
            schedules, self._posterior, context, contexts, remaining_steps, seed
        )
        return schedules[np.argmax(mean_returns)]


@functools.partial(jax.jit, static_argnums=0)
def compute_exploration_level(
    rule: SelectionRule, schedule: ArrayLike, remaining_steps: ArrayLike
) -> Array:
    """Return e = height * sigmoid(steepness * (remaining_steps - midpoint)).

    `schedule` is (height, midpoint, steepness). For "ucb", return the standard normal quantile of
    the confidence level (1 + e) / 2 instead.
    """
    height, midpoint, steepness = schedule
    level = height * jax.nn.sigmoid(steepness * (remaining_steps - midpoint))
    return jax.scipy.special.ndtri((1 + level) / 2) if rule == "ucb" else level


@functools.lru_cache(16)
def _compile_model(model: BanditModel) -> tuple[Any, Any]:
    update = jit(lambda *arguments: model.update(*arguments))
    estimate = jit(lambda *arguments: model.estimate(*arguments))
    return update, estimate


@functools.lru_cache(16)
def _make_schedule_evaluator(model: BanditModel, rule: SelectionRule, simulations: int) -> Any:
    """Build a function that returns each schedule's mean return, with common random numbers."""

    def simulate_return(
        schedule: Array,
        posterior: Any,
        context: Array,
        contexts: Array,
        remaining_steps: Array,
        key: Array,
    ) -> Array:
        parameters = model.sample_parameters(posterior, key)

        def step(step_index: Array, carry: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
            posterior, context, total_reward = carry
            keys = jax.random.split(jax.random.fold_in(key, step_index), 3)
            epsilon_sample, context_sample = jax.random.uniform(keys[0], (2,))
            estimate = model.estimate(posterior, context)
            noise = jax.random.normal(keys[1], (model.arms,))
            level = compute_exploration_level(rule, schedule, remaining_steps - step_index)
            arm = select_arm(rule, level, estimate, epsilon_sample, noise)
            next_context = contexts[(context_sample * len(contexts)).astype(int)]
            proposed_pull = BanditTransition(context, arm, 0.0, next_context)
            pull, expected_reward = model.simulate_pull(parameters, proposed_pull, keys[2])
            return model.update(posterior, pull), pull.next_context, total_reward + expected_reward

        return jax.lax.fori_loop(0, remaining_steps.astype(int), step, (posterior, context, 0.0))[2]

    def evaluate_schedules(schedules: Array, *arguments: Any) -> Array:
        posterior, context, contexts, remaining_steps, seed = arguments
        keys = jax.random.split(make_key(seed, jnp.uint32(0)), simulations)

        def compute_mean_return(schedule: Array) -> Array:
            conditions = schedule, posterior, context, contexts, remaining_steps
            return jax.vmap(lambda key: simulate_return(*conditions, key))(keys).mean()

        return jax.vmap(compute_mean_return)(schedules)

    return jit(evaluate_schedules)
