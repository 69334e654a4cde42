"""A backend from outside the package, written with public imports only."""

import tomllib

import gymnasium
import numpy as np
import pytest
import safetensors.numpy

import outrider
from outrider import parts

LENGTH, TIME_LIMIT = 6, 20


class Corridor(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, LENGTH, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.position = 0
        return np.float32([0]), {}

    def step(self, action):
        self.position = max(self.position + 2 * action - 1, 0)
        is_at_goal = self.position == LENGTH
        return np.float32([self.position]), float(is_at_goal), is_at_goal, False, {}


class BatchedCorridor(parts.VectorEnv):
    def __init__(self, num_envs, episode_limit):
        self.positions, self.elapsed_steps = np.zeros((2, num_envs))
        self.episode_limit = episode_limit

    def reset(self, env_indices, seeds):
        self.positions[env_indices] = self.elapsed_steps[env_indices] = 0
        return {"observation": self.positions[env_indices, None]}

    def step(self, env_indices, action):
        positions = np.maximum(self.positions[env_indices] + 2 * action.discrete[:, 0] - 1, 0)
        self.positions[env_indices] = positions
        self.elapsed_steps[env_indices] += 1
        return parts.StepResult(
            observation={"observation": positions[:, None]},
            reward=positions == LENGTH,
            terminated=positions == LENGTH,
            truncated=self.elapsed_steps[env_indices] >= self.episode_limit,
            success=np.full(len(env_indices), -1),  # not reported
        )


class NumPyBackend(parts.Backend):
    def make_envs(self, context, num_envs, seed):
        return BatchedCorridor(num_envs, context.episode_limit)


def solve_corridor(backend, steps=1500, **kwargs):
    settings = {"num_envs": 8, "rollout_size": 128}
    kwargs |= {"episode_limit": TIME_LIMIT, "settings": settings, "progress": False}
    return outrider.solve(Corridor, method="ppo", backend=backend, steps=steps, **kwargs)


def load_training_state(run_directory):
    arrays = safetensors.numpy.load_file(run_directory / "checkpoint.safetensors")
    return {name: array for name, array in arrays.items() if name.startswith("training.")}


@pytest.mark.slow
def test_custom_backend_trains_and_resumes_like_gymnasium(tmp_path):
    custom_directory, reference_directory = tmp_path / "custom", tmp_path / "reference"
    solve_corridor(NumPyBackend(), out=custom_directory)
    settings = tomllib.loads((custom_directory / "settings.toml").read_text())
    assert settings["own_code"] == ["env", "backend"]
    with pytest.raises(outrider.OutriderError, match="Pass it again as backend="):
        outrider.resume(custom_directory, env=Corridor)
    result = outrider.resume(
        custom_directory, env=Corridor, backend=NumPyBackend(), steps=3000, progress=False
    )
    reference = solve_corridor("gymnasium", 3000, out=reference_directory)
    assert result.backend == "NumPyBackend" and result.evaluation == reference.evaluation
    np.testing.assert_equal(*map(load_training_state, (custom_directory, reference_directory)))
    assert outrider.evaluate(custom_directory, env=Corridor, episodes=2).episodes == 2
    with pytest.raises(outrider.OutriderError, match="no custom backend"):
        outrider.resume(reference_directory, env=Corridor, backend=NumPyBackend())


@pytest.mark.slow
def test_rewards_of_custom_backend_do_not_decide_solved(monkeypatch):
    step = BatchedCorridor.step

    def step_with_false_reward(envs, env_indices, action):
        return step(envs, env_indices, action)._replace(reward=np.full(len(env_indices), 5))

    monkeypatch.setattr(BatchedCorridor, "step", step_with_false_reward)
    result = solve_corridor(NumPyBackend(), target_return=2)
    assert not result.solved and result.evaluation.mean_return <= 1


@pytest.mark.parametrize(
    ("observation", "message"),
    [(np.zeros((8, 1)), "not a dictionary"), ({"observation": np.zeros(8)}, r"shape \(8,\)")],
)
def test_malformed_observation_of_custom_backend_raises(observation, message, monkeypatch):
    monkeypatch.setattr(BatchedCorridor, "reset", lambda *_: observation)
    with pytest.raises(outrider.OutriderError, match=f"NumPyBackend backend returned .*{message}"):
        solve_corridor(NumPyBackend())


def test_invalid_or_unsupported_backend_raises():
    with pytest.raises(outrider.OutriderError, match="must be an instance"):
        solve_corridor(NumPyBackend)
    with pytest.raises(outrider.OutriderError, match="NumPyBackend backend cannot run Corridor"):
        solve_corridor(NumPyBackend(), success=lambda episode: True)
