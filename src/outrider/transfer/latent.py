"""Exploration in a latent space learned from previous tasks' rewards (Vezzani et al., 2019)."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from os import PathLike
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.agents.on_policy import OnPolicy
from outrider.agents.reward_streams import Rewards
from outrider.bonuses.bonus import Bonus
from outrider.bonuses.encoded_novelty import EncodedNovelty
from outrider.bonuses.encoders import Encoder
from outrider.bonuses.networks import MLP
from outrider.core.compilation import jit
from outrider.core.errors import OutriderError
from outrider.core.interfaces import Component, InitContext
from outrider.core.types import ArrayLike, Rollout
from outrider.core.validation import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    parse_finite_array,
)
from outrider.learners.ppo import PPO
from outrider.methods import bonuses
from outrider.networks.distributions import select_by_index
from outrider.networks.layers import Linear
from outrider.networks.supervised import fit_supervised, sample_indices
from outrider.storage import checkpoint


class LatentEncoderConfig(Component):
    """Settings of `latent_encoder`.

    Attributes:
        dimensions: Size of the embedding.
        width: Hidden layer size.
        sparsity: Weight of a group lasso penalty on each input's weights, which is not in the
            paper.
        updates: Number of gradient steps.
        batch_size: Samples per gradient step.
        learning_rate: Learning rate of the optimizer.
        seed: Random seed.
    """

    dimensions: PositiveInt = 2
    width: PositiveInt = 64
    sparsity: NonNegativeFloat = 0.003
    updates: PositiveInt = 2000
    batch_size: PositiveInt = 256
    learning_rate: PositiveFloat = 0.01
    seed: NonNegativeInt = 0


class Standardization(NamedTuple):
    mean: ArrayLike
    inverse_std: ArrayLike

    @classmethod
    def from_samples(cls, samples: np.ndarray) -> Standardization:
        std = samples.std(0)
        return cls(np.float32(samples.mean(0)), np.float32((std > 0) / (std + (std == 0))))

    def __call__(self, x: ArrayLike) -> ArrayLike:
        return (x - self.mean) * self.inverse_std


class LatentEncoderParams(NamedTuple):
    input_standardization: Standardization
    network: MLP
    output_standardization: Standardization

    def __call__(self, x: Array) -> Array:
        return self.output_standardization(self.network(self.input_standardization(x)))


class LatentEncoder(Encoder):
    """A frozen state encoder. `latent_encoder` creates it.

    A state is a flattened observation, with dictionary entries in sorted key order.

    Attributes:
        params: The network and its input and output standardization.
    """

    params: LatentEncoderParams

    @property
    def dimensions(self) -> int:
        return len(self.params.output_standardization.mean)

    def __call__(self, states: Any) -> np.ndarray:
        """Map `states` [..., state_size] to embeddings [..., dimensions]."""
        state_array = parse_finite_array("states", states).astype(np.float32)
        self._check_state_size(state_array.shape[-1] if state_array.ndim else 0)
        return np.asarray(self.params(jnp.asarray(state_array)))

    def bonus(self, name: str = "counts") -> Bonus:
        """Return the bonus called `name`, computed on embeddings instead of observations."""
        base_bonus = bonuses.make_bonus(name)
        return replace(base_bonus, measure=EncodedNovelty(self, base_bonus.measure))

    def method(self, bonus: str = "counts") -> OnPolicy:
        """Return a PPO agent with `self.bonus(bonus)`, to pass to `solve` as `method`."""
        return OnPolicy(PPO(), Rewards(bonuses=(self.bonus(bonus),)))

    def save(self, path: str | PathLike[str]) -> None:
        """Save the encoder to the file `path`."""
        sizes = [*self.params.network.hidden.weight.shape, self.dimensions]
        checkpoint.save_arrays(path, "encoder", self.params, {"sizes": sizes})

    @classmethod
    def load(cls, path: str | PathLike[str]) -> LatentEncoder:
        """Load an encoder from the file `path`, which `save` wrote."""
        with closing(checkpoint.CheckpointReader(path, "encoder")) as reader:
            input_size, width, output_size = reader.header["sizes"]
            network = MLP(input_size, width, output_size, np.random.default_rng(0))
            input_standardization, output_standardization = (
                Standardization.from_samples(np.zeros((1, size)))
                for size in (input_size, output_size)
            )
            template = LatentEncoderParams(input_standardization, network, output_standardization)
            return cls(reader.read_like(template))

    def init(self, context: InitContext) -> LatentEncoderParams:
        self._check_state_size(sum(field.size for field in context.spec.observations))
        fields = sorted(context.spec.observations, key=lambda field: field.name)
        origin = np.concatenate([field.origin or np.zeros(field.size) for field in fields])
        # A run's observations have their origin subtracted, so shift the mean to match.
        shifted_mean = np.float32(self.params.input_standardization.mean - origin)
        return eqx.tree_at(
            lambda params: params.input_standardization.mean, self.params, shifted_mean
        )

    def encode_rollout(
        self, state: LatentEncoderParams, rollout: Rollout
    ) -> tuple[LatentEncoderParams, Array, Array]:
        def embed_observation(observation: dict[str, Array]) -> Array:
            arrays = [x for name, x in sorted(observation.items()) if not name.startswith("@")]
            shape = rollout.percept.first.shape
            return state(jnp.concatenate([x.reshape(*shape, -1) for x in arrays], -1))

        embedding = embed_observation(rollout.percept.observation)
        return state, embedding, embed_observation(rollout.outcome.observation)

    def _check_state_size(self, size: int) -> None:
        if size != (expected_size := len(self.params.input_standardization.mean)):
            raise OutriderError(f"The encoder expects states of size {expected_size}, got {size}.")


def latent_encoder(tasks: Sequence[tuple[Any, Any]], **settings: Any) -> LatentEncoder:
    """Train a bottleneck encoder from whose embedding one head per task predicts its reward.

    Args:
        tasks: One pair (states [samples, ...], rewards [samples]) per previous task.
        **settings: Fields of `LatentEncoderConfig`.

    Returns:
        The encoder. Its embeddings have mean 0 and standard deviation 1 on the training states.
    """
    config = LatentEncoderConfig.from_settings(**settings)
    states, rewards, task_indices = _concatenate_tasks(tasks)
    rng = np.random.default_rng(config.seed)
    input_standardization = Standardization.from_samples(states)
    width = config.width
    encoder = MLP(states.shape[1], width, config.dimensions, rng)
    heads = Linear(config.dimensions, width, rng), MLP(width, width, len(tasks), rng)

    def compute_loss(params: tuple[Any, ...], data: tuple[Array, ...], key: Array) -> Array:
        encoder, head_input_layer, heads = params
        indices = sample_indices(key, config.batch_size, len(states))
        state, reward, task_indices = (x[indices] for x in data)
        predicted_rewards = heads(jnp.tanh(head_input_layer(encoder(state))))
        error = select_by_index(predicted_rewards, task_indices) - reward
        group_lasso = jnp.sqrt((encoder.hidden.weight**2).sum(-1) + 1e-12).sum()
        return (error**2).mean() + config.sparsity * group_lasso

    data = np.float32(input_standardization(states)), np.float32(rewards), task_indices
    encoder = fit_supervised(
        compute_loss, (encoder, *heads), data, config.updates, config.learning_rate, config.seed
    )[0]
    embeddings = np.asarray(jit(lambda network, x: network(x))(encoder, data[0]))
    output_standardization = Standardization.from_samples(embeddings)
    return LatentEncoder(
        LatentEncoderParams(input_standardization, encoder, output_standardization)
    )


def _concatenate_tasks(
    tasks: Sequence[tuple[Any, Any]],
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return (all states, rewards standardized per task, the task index of each sample)."""
    pairs = [*tasks] if isinstance(tasks, Sequence) else []
    if not pairs or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise OutriderError("tasks must be a list with a pair (states, rewards) for each task.")
    states, rewards = [], []
    for task_index, pair in enumerate(pairs):
        task_states = parse_finite_array("states", pair[0])
        task_rewards = parse_finite_array("rewards", pair[1]).ravel()
        if not task_rewards.size or task_states.shape[:1] != task_rewards.shape:
            raise OutriderError(
                f"Task {task_index} has states {task_states.shape} and {task_rewards.size} rewards."
            )
        states.append(task_states.reshape(len(task_rewards), -1))
        rewards.append(Standardization.from_samples(task_rewards)(task_rewards))
    if len(sizes := {x.shape[1] for x in states}) > 1:
        raise OutriderError(f"The tasks' states differ in size: {sorted(sizes)}.")
    if not any(task_rewards.any() for task_rewards in rewards):
        raise OutriderError("Every task's rewards are constant, so there is nothing to predict.")
    task_indices = np.repeat(np.arange(len(pairs), dtype=np.int32), [*map(len, rewards)])
    return np.vstack(states), np.concatenate(rewards), task_indices
