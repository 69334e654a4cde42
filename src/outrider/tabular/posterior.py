"""Planners that sample MDPs from the posterior: PSRL and epistemic-risk planning."""

from typing import Any, Literal, NamedTuple

import numpy as np

from outrider.core.errors import OutriderError
from outrider.core.validation import FloatNotNaN, Fraction, PositiveInt
from outrider.tabular.mdp_statistics import (
    MDPStatistics,
    append_terminal_value,
    compute_greedy_policy,
    run_value_iteration,
)
from outrider.tabular.planner import Planner, PlanningProblem


class SampledMDPs(NamedTuple):
    reward: np.ndarray  # [models, states, actions]
    # Sparse [models * pairs, models * (states + 1)]: discount * transition probability.
    discounted_transitions: Any

    @classmethod
    def from_posterior(
        cls,
        statistics: MDPStatistics,
        discount: float,
        model_count: int,
        stick_count: int,
        rng: np.random.Generator,
    ) -> SampledMDPs:
        """Sample `model_count` MDPs from the posterior.

        Transitions have a Dirichlet prior with a total pseudo-count of 1, sampled by stick
        breaking with `stick_count` next states. Mean rewards are Gaussian. Their prior is 1
        pseudo-observation of reward 0, with the largest absolute reward as its standard deviation.
        """
        from scipy import sparse

        pair_index, next_state, transition_count = statistics.transition_counts.T
        state_count, action_count = statistics.visit_counts.shape
        posterior_counts = statistics.visit_counts + 1.0
        prior_std = np.abs(statistics.reward_range).max()
        pair_count = state_count * action_count
        noise = rng.standard_normal((model_count, state_count, action_count))
        reward_sum = (posterior_counts - 1) * statistics.reward_mean
        reward_sum_std = np.sqrt(prior_std**2 + statistics.reward_squared_deviations)
        reward = (reward_sum + reward_sum_std * noise) / posterior_counts

        remaining_mass = np.cumprod(rng.random((model_count, stick_count, pair_count)), 1)
        remaining_mass[:, -1] = 0
        prior_mass = rng.standard_exponential((model_count, 1, pair_count))
        stick_weights = -np.diff(remaining_mass, axis=1, prepend=1) * prior_mass
        observed_weights = rng.gamma(transition_count, size=(model_count, len(transition_count)))
        weight = np.hstack([observed_weights, stick_weights.reshape(model_count, -1)])
        prior_next_states = rng.integers(
            state_count + statistics.has_terminal_transitions,
            size=(model_count, stick_count * pair_count),
        )
        observed_next_states = np.tile(next_state % (state_count + 1), (model_count, 1))
        column = np.hstack([observed_next_states, prior_next_states])
        model_index = np.arange(model_count)[:, None]
        all_pair_indices = np.append(pair_index, np.tile(np.arange(pair_count), stick_count))
        row = (all_pair_indices + model_index * pair_count).ravel()
        probability = weight.ravel() / np.bincount(row, weight.ravel())[row]
        coordinates = row, (column + model_index * (state_count + 1)).ravel()
        shape = model_count * pair_count, model_count * (state_count + 1)
        return cls(reward, sparse.csr_array((discount * probability, coordinates), shape))

    def compute_q_values(self, values: np.ndarray) -> np.ndarray:
        """Return Q-values [models, states, actions] for next-state `values` [models, states]."""
        bootstrap_value = self.discounted_transitions @ append_terminal_value(values).ravel()
        return self.reward + bootstrap_value.reshape(self.reward.shape)


class PosteriorPlanner(Planner):
    """Base of the planners that solve MDPs sampled from the posterior.

    Attributes:
        stick_count: Next states in the truncated stick-breaking sample of the transition prior.
        max_sweeps: Limit on the value iteration sweeps of one plan. The next plan continues from
            its values.
    """

    stick_count: PositiveInt = 3
    max_sweeps: PositiveInt = 50

    def should_replan(
        self, counts_at_plan: np.ndarray, new_counts: np.ndarray, has_episode_ended: bool
    ) -> bool:
        """Also replan after each episode, and after sqrt(2 * earlier steps) new steps."""
        return bool(
            has_episode_ended
            or new_counts.sum() ** 2 >= 2 * counts_at_plan.sum()
            or super().should_replan(counts_at_plan, new_counts, has_episode_ended)
        )

    def _sample_models(self, problem: PlanningProblem, model_count: int) -> SampledMDPs:
        return SampledMDPs.from_posterior(
            problem.statistics, problem.discount, model_count, self.stick_count, problem.rng
        )


class PSRL(PosteriorPlanner):
    """Posterior sampling: the optimal policy of 1 sampled MDP (Osband, Russo and Van Roy, 2013)."""

    def compute_plan(self, problem: PlanningProblem) -> tuple[np.ndarray, np.ndarray]:
        models = self._sample_models(problem, 1)
        return run_multi_model_value_iteration(
            models, problem.statistics, problem.values, beta=0.0, max_sweeps=self.max_sweeps
        )


class EpistemicRisk(PosteriorPlanner):
    """Optimizes one policy over many sampled MDPs (Eriksson and Dimitrakakis, 2019).

    The objective is a utility of the policy's expected returns J in the models: the CVaR, or
    log(mean(exp(beta * J))) / beta. Only model uncertainty counts as risk. Randomness within a
    model does not.

    Attributes:
        solver: `value-iteration` and `policy-gradient` maximize the exponential utility, and `cvar`
            the mean of the worst fraction `alpha` of J. The last two require a discount below 1.
        beta: Risk parameter, per unit of return: risk-averse below 0, risk-seeking above.
        alpha: Tail fraction of the `cvar` solver.
        model_count: Number of MDPs sampled for each plan.
        frank_wolfe_steps: Policy updates per plan of the `policy-gradient` and `cvar` solvers.
        sweeps_per_step: Policy evaluation sweeps before each of those updates.
    """

    solver: Literal["value-iteration", "policy-gradient", "cvar"] = "value-iteration"
    beta: FloatNotNaN = 1.0
    alpha: Fraction = 0.25
    model_count: PositiveInt = 16
    frank_wolfe_steps: PositiveInt = 40
    sweeps_per_step: PositiveInt = 6

    @property
    def is_plan_deployable(self) -> bool:
        return self.solver == "cvar" or self.beta < 0

    def compute_plan(self, problem: PlanningProblem) -> tuple[np.ndarray, np.ndarray]:
        if problem.discount == 1 and self.solver != "value-iteration":
            raise OutriderError(f"solver={self.solver!r} requires a discount below 1.")
        models = self._sample_models(problem, self.model_count)
        return self.solve_models(models, problem.statistics, problem.values)

    def solve_models(
        self, models: SampledMDPs, statistics: MDPStatistics, values: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return (policy [states, actions], values [states]) for `models`, starting at `values`."""
        if self.solver == "value-iteration":
            return run_multi_model_value_iteration(
                models, statistics, values, self.beta, self.max_sweeps
            )
        return self._run_frank_wolfe(models, statistics, values)

    def compute_utility_gradient(self, returns: np.ndarray) -> np.ndarray:
        """Return the gradient of the utility with respect to `returns` [models]."""
        if self.solver == "cvar":
            tail_size = max(self.alpha * len(returns), 1)
            return np.clip(tail_size - returns.argsort().argsort(), 0, 1) / tail_size
        utility = compute_entropic_utility(returns, self.beta)
        return np.exp(self.beta * (returns - utility)) / len(returns)

    def _run_frank_wolfe(
        self, models: SampledMDPs, statistics: MDPStatistics, values: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Maximize the utility by Frank-Wolfe steps on the policy's probabilities.

        The gradient for p(a | s) is the sum over models of
        utility gradient * occupancy(s) * Q(s, a). Occupancies and Q-values are refined by
        `sweeps_per_step` sweeps per step.
        """
        model_count, transposed_transitions = len(models.reward), models.discounted_transitions.T
        initial_counts = statistics.initial_state_counts
        initial_distribution = initial_counts / max(initial_counts.sum(), 1) + 1e-9
        policy = statistics.action_mask / statistics.action_mask.sum(-1, keepdims=True)
        values = np.tile(values, (model_count, 1))
        occupancy = np.tile(initial_distribution, (model_count, 1))
        for step in range(self.frank_wolfe_steps):
            for _ in range(self.sweeps_per_step):
                q_values = models.compute_q_values(values)
                values = np.einsum("msa,sa->ms", q_values, policy)
                inflow = transposed_transitions @ (occupancy[..., None] * policy).ravel()
                occupancy = initial_distribution + inflow.reshape(model_count, -1)[:, :-1]
            model_weights = self.compute_utility_gradient(values @ initial_distribution)
            gradient = np.einsum("ms,msa->sa", model_weights[:, None] * occupancy, q_values)
            vertex_policy = compute_greedy_policy(gradient, statistics)
            policy = policy + 2 / (step + 2) * (vertex_policy - policy)
        return policy, values.mean(0)


def compute_entropic_utility(returns: np.ndarray, beta: float) -> np.ndarray:
    """Return log(mean(exp(beta * returns))) / beta along axis 0, or the mean if `beta` is 0."""
    if beta == 0 or len(returns) == 1:
        return returns.mean(0)
    shift = returns.max(0) if beta > 0 else returns.min(0)
    return shift + np.log1p(np.expm1(beta * (returns - shift)).mean(0)) / beta


def run_multi_model_value_iteration(
    models: SampledMDPs, statistics: MDPStatistics, values: np.ndarray, beta: float, max_sweeps: int
) -> tuple[np.ndarray, np.ndarray]:
    """Run value iteration in all models, with the highest-utility action shared among them."""

    def sweep(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        q_values = models.compute_q_values(values)
        utility = compute_entropic_utility(q_values, beta)
        utility = np.where(statistics.action_mask, utility, -np.inf)
        return utility, q_values[:, np.arange(len(utility)), utility.argmax(-1)]

    initial_values = np.tile(values, (len(models.reward), 1))
    tolerance = 1e-3 * np.ptp(statistics.reward_range)
    utility, values = run_value_iteration(
        sweep, initial_values, statistics.has_terminal_transitions, tolerance, max_sweeps
    )
    return compute_greedy_policy(utility, statistics), values.mean(0)
