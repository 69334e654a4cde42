import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

import outrider
from outrider.tasks.mountain_hunt import MountainHunt
from outrider.teams import icql
from outrider.teams.icql_learner import ICQL, compute_lambda_returns

pettingzoo = pytest.importorskip("pettingzoo")


class SignalEnv(pettingzoo.ParallelEnv):
    """A 2-step task for 3 agents.

    "left" and "right" have equal spaces. In step 2 they must respond differently to a signal that
    is visible only in step 1. "other" has different spaces and an action mask, and is done after
    step 1.
    """

    possible_agents = ("left", "right", "other")

    def observation_space(self, agent):
        return spaces.Box(0, 1, (2,)) if agent == "other" else spaces.Discrete(3)

    def action_space(self, agent):
        return spaces.Discrete(3, start=1) if agent == "other" else spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.signal = list(self.possible_agents), seed % 2
        observations = {"left": self.signal, "right": self.signal, "other": np.zeros(2)}
        return observations, {"other": {"action_mask": np.array([1, 1, 0])}}

    def step(self, actions):
        assert [*actions] == self.agents and actions.get("other") != 3
        if "other" in actions:
            reward, self.agents = actions["other"] - 1, ["left", "right"]
        else:
            reward = (actions["left"] == self.signal) + (actions["right"] != self.signal)
            self.agents = []
        terminations = {agent: agent not in self.agents for agent in actions}
        return (
            {"left": 2, "right": 2},
            dict.fromkeys(self.possible_agents, reward),
            terminations,
            {},
            {},
        )


def test_lambda_returns_match_analytic_values():
    reward = np.float32([[1], [2], [9]])
    bootstrap_value = np.float32([[10], [20], [99]])
    continuation_discount = np.full((3, 1), 0.5)
    returns = compute_lambda_returns(
        reward, bootstrap_value, continuation_discount, np.array([[1], [1], [0]]), 0.8
    )
    assert_allclose(returns[:2, 0], [1 + 0.5 * (0.2 * 10 + 0.8 * 12), 12])


def test_icql_bonus_uses_maximum_uncertainty_over_agents():
    embeddings = np.array([[[3.0, 0], [0, 7]], [[3, 0], [5, 0]]])
    assert_allclose(
        ICQL().compute_bonus(np.diag([0.01, 0.25]), embeddings), [0.049, 0.009], atol=1e-6
    )


@pytest.mark.slow
def test_icql_learns_decentralized_policies_for_heterogeneous_agents(tmp_path):
    settings = {
        "epsilon_steps": 2000,
        "width": 16,
        "window": 2,
        "learning_rate": 0.01,
        "updates_per_step": 0.2,
    }
    team, env = icql(SignalEnv, steps=4000, settings=settings), SignalEnv()
    assert team.evaluation.mean_return == 3
    team.policies["right"].save(tmp_path / "right")
    team.policies["right"] = outrider.load(tmp_path / "right")
    for seed in (0, 1):
        team.reset()
        observations, first_rewards, *_ = env.step(team(*env.reset(seed)))
        assert first_rewards["left"] + env.step(team(observations))[1]["left"] == 3


def test_mountain_hunt_terminates_when_prey_is_surrounded():
    env = MountainHunt(rows=3, columns=3)
    env.reset(seed=0)
    env._positions = [(0, 1), (1, 0), (1, 1), (0, 0), (2, 2)]
    _, rewards, terminations, *_ = env.step(dict.fromkeys(env.agents, 0))
    assert set(rewards.values()) == {10} and all(terminations.values()) and not env.agents


@pytest.mark.parametrize(
    ("env", "message"),
    [(SignalEnv(), "needs a function"), (object, "PettingZoo parallel environment")],
)
def test_icql_rejects_invalid_env(env, message):
    with pytest.raises(outrider.OutriderError, match=message):
        icql(env)
