"""A replay sampler that is defined outside the package, with public imports only."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import outrider
from outrider.parts import DQN, OffPolicy, ReplaySampler


class NewestTerminalSampler(ReplaySampler):
    """Replaces a fraction of the samples by the last step of an environment's newest episode."""

    terminal_fraction: float = 0.25

    def init(self, buffer):
        return np.full(buffer.num_envs, -1, np.int32)

    def add(self, state, buffer, stored_rollout):
        terminated = stored_rollout.rollout.outcome.terminated
        return jnp.maximum(state, jnp.where(terminated, stored_rollout.positions, -1).max(0))

    def sample(self, state, buffer, samples, key):
        position = state[samples.env_index]
        is_stored = position >= buffer.oldest_position[samples.env_index]
        is_selected = jax.random.uniform(key, position.shape) < self.terminal_fraction
        return samples.replace_where(is_stored & is_selected, samples.env_index, position)


@pytest.mark.slow
def test_user_sampler_changes_training_and_resumes_exactly(tmp_path):
    agent = OffPolicy(DQN(width=16), samplers=(NewestTerminalSampler(),), capacity=4000)

    def train_agent(name, steps, **settings):
        outrider.solve(
            "CartPole-v1",
            method=agent,
            steps=steps,
            out=tmp_path / name,
            eval_episodes=10,
            settings=settings,
            progress=False,
        )

    def load_training_state(name):
        arrays = safetensors.numpy.load_file(tmp_path / name / "checkpoint.safetensors")
        return {key: array.tobytes() for key, array in arrays.items() if "train_state" in key}

    train_agent("uninterrupted", 3000)
    train_agent("unused", 3000, terminal_fraction=0.0)
    train_agent("resumed", 2000)
    outrider.resume(tmp_path / "resumed", method=agent, steps=3000, progress=False)

    expected = load_training_state("uninterrupted")
    assert any("sampler_states" in key for key in expected)
    assert load_training_state("resumed") == expected != load_training_state("unused")
