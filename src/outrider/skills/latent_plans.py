"""Play-LMP (Lynch et al., 2019): goal reaching with latent plans learned from unlabeled play."""

import dataclasses
from contextlib import closing
from os import PathLike
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.bonuses.networks import MLP
from outrider.core.compilation import jit
from outrider.core.errors import OutriderError
from outrider.core.interfaces import Component
from outrider.core.prng import make_key
from outrider.core.pytrees import merge_leading_axes, tree_take, tree_where
from outrider.core.spaces import EnvironmentSpec
from outrider.core.types import Action, Observation
from outrider.core.validation import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    check_value,
)
from outrider.envs.observations import ObservationReader
from outrider.networks.distributions import ActionDistribution
from outrider.networks.layers import GRU, Linear, Torso
from outrider.networks.preprocessing import ObservationPreprocessor
from outrider.networks.supervised import fit_supervised, sample_indices
from outrider.skills import play_dataset
from outrider.skills.play_dataset import PlayDataset
from outrider.storage import checkpoint

_MAX_NORMALIZER_SAMPLES = 4096

Gaussian = tuple[Array, Array]  # (mean, log standard deviation)


class PlayLMPConfig(Component):
    """Settings of `play_lmp`.

    Attributes:
        window: Maximum steps to a training goal, and the replanning interval.
        plan_size: Size of the latent plan. 0 gives the paper's baseline, goal-conditioned behavior
            cloning.
        posterior_observation_count: Evenly spaced observations of a window that the plan posterior
            reads.
        beta: Weight of the KL divergence between the plan posterior and prior.
        width: Hidden layer size.
        updates: Number of gradient steps.
        batch_size: Windows per gradient step.
        learning_rate: Learning rate of the optimizer.
        seed: Random seed.
    """

    window: PositiveInt = 32
    plan_size: NonNegativeInt = 8
    posterior_observation_count: PositiveInt = 8
    beta: NonNegativeFloat = 0.01
    width: PositiveInt = 64
    updates: PositiveInt = 3000
    batch_size: PositiveInt = 32
    learning_rate: PositiveFloat = 3e-3
    seed: NonNegativeInt = 0


class PlayLMPNetworks(eqx.Module):
    torso: Torso
    window_encoders: tuple[GRU, GRU]  # forward and backward directions
    plan_recognition: MLP
    plan_proposal: MLP
    policy_input: MLP
    gru: GRU
    head: Linear

    def __init__(
        self, preprocessor: ObservationPreprocessor, spec: EnvironmentSpec, config: PlayLMPConfig
    ) -> None:
        rng, width, plan_size = np.random.default_rng(config.seed), config.width, config.plan_size
        self.torso = Torso(preprocessor, (width,), rng)
        self.window_encoders = GRU(width, rng), GRU(width, rng)
        self.plan_recognition = MLP(2 * width, width, 2 * plan_size, rng)
        self.plan_proposal = MLP(2 * width, width, 2 * plan_size, rng)
        self.policy_input = MLP(2 * width + plan_size, width, width, rng)
        self.gru = GRU(width, rng)
        self.head = Linear(width, ActionDistribution.get_head_size(spec), rng, gain=0.01)

    def compute_posterior(self, embeddings: Array) -> Gaussian:
        initial_hidden, is_first = 0 * embeddings[0], jnp.zeros(embeddings.shape[:2], bool)
        final_states = (
            encoder(initial_hidden, sequence, is_first)[-1]
            for encoder, sequence in zip(
                self.window_encoders, (embeddings, embeddings[::-1]), strict=True
            )
        )
        return _parameterize_gaussian(self.plan_recognition(*final_states))

    def compute_prior(self, initial_embedding: Array, goal_embedding: Array) -> Gaussian:
        return _parameterize_gaussian(self.plan_proposal(initial_embedding, goal_embedding))

    def compute_action_parameters(
        self, hidden: Array, embeddings: Array, goal_embedding: Array, plan: Array
    ) -> tuple[Array, Array]:
        """Return the action distributions' parameters and the final hidden state.

        `embeddings` is [time, batch, width], and the parameters are [time, batch, head_size].
        """
        conditions = (jnp.tile(x, (len(embeddings), 1, 1)) for x in (goal_embedding, plan))
        inputs = self.policy_input(embeddings, *conditions)
        hidden_states = self.gru(hidden, inputs, jnp.zeros(embeddings.shape[:2], bool))
        return self.head(jax.nn.relu(inputs + hidden_states)), hidden_states[-1]


class PlayPolicy:
    """A goal-conditioned policy, where a goal is an observation. `play_lmp` creates it."""

    def __init__(
        self,
        spec: EnvironmentSpec,
        config: PlayLMPConfig,
        params: tuple[ObservationPreprocessor, PlayLMPNetworks],
    ) -> None:
        self._spec, self._config, self._params = spec, config, jax.device_put(params)
        self._reader, self._step = ObservationReader(spec, {}), jit(self._compute_step)
        self.reset()

    def reset(self, seed: int = 0) -> None:
        """Clear the plan and the hidden state. Call this for each new goal.

        Args:
            seed: Seeds the sampling of plans and actions.
        """
        check_value("seed", seed, NonNegativeInt)
        self._rng_counter = np.array([seed % 2**32, 0], np.uint32)
        self._carry: tuple[Array, Array] | None = None  # (hidden state, plan)

    def __call__(self, observation: Any, goal: Any) -> Any:
        """Return the action for one `observation` and the `goal` observation."""
        return self.act([observation], [goal])[0]

    def act(self, observations: Any, goals: Any) -> list[Any]:
        """Act in a batch of episodes that started at the same time.

        Args:
            observations: One observation per episode.
            goals: One goal observation per episode.

        Returns:
            One action per episode.

        Raises:
            OutriderError: If the lengths of `observations` and `goals` differ, or are not those of
                the previous call since `reset`.
        """
        batch_size, config = len(observations), self._config
        if len(goals) != batch_size:
            raise OutriderError(
                f"act needs one goal per observation, got {batch_size} observations and "
                f"{len(goals)} goals."
            )
        if self._carry and len(self._carry[0]) != batch_size:
            raise OutriderError(
                f"act got {batch_size} observations, but the previous call got "
                f"{len(self._carry[0])}. Call reset() before changing the number of episodes."
            )
        observations_and_goals = self._spec.make_zero_observation(2 * batch_size)
        for index, observation in enumerate([*observations, *goals]):
            self._reader.read_into(observations_and_goals, index, observation, {})
        zero_carry = tuple(
            np.zeros((batch_size, size), np.float32) for size in (config.width, config.plan_size)
        )
        self._carry, action = self._step(
            self._params, self._carry or zero_carry, observations_and_goals, self._rng_counter
        )
        self._rng_counter = self._rng_counter + np.array([0, 1], np.uint32)
        return self._spec.to_env_actions(Action(*map(np.asarray, action)))

    def save(self, path: str | PathLike[str]) -> None:
        """Save the policy to the file `path`."""
        header = {
            "spec": dataclasses.asdict(self._spec),
            "settings": dataclasses.asdict(self._config),
        }
        checkpoint.save_arrays(path, "play policy", self._params, header)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> PlayPolicy:
        """Load a policy from the file `path`, which `save` wrote."""
        with closing(checkpoint.CheckpointReader(path, "play policy")) as reader:
            spec = EnvironmentSpec.from_json(reader.header["spec"])
            config = PlayLMPConfig.from_settings(**reader.header["settings"])
            preprocessor = ObservationPreprocessor.build(
                spec.observations, spec.make_zero_observation(1)
            )
            template = preprocessor, PlayLMPNetworks(preprocessor, spec, config)
            return cls(spec, config, reader.read_like(template))

    def _compute_step(
        self, params: Any, carry: Any, observations_and_goals: Observation, rng_counter: Array
    ) -> Any:
        (preprocessor, networks), keys = params, jax.random.split(make_key(*rng_counter))
        embedding, goal_embedding = jnp.split(
            networks.torso(preprocessor(observations_and_goals)), 2
        )
        prior = networks.compute_prior(embedding, goal_embedding)
        replanned_carry = 0 * carry[0], _sample_gaussian(prior, keys[0])
        hidden, plan = tree_where(rng_counter[1] % self._config.window == 0, replanned_carry, carry)
        action_parameters, hidden = networks.compute_action_parameters(
            hidden, embedding[None], goal_embedding, plan
        )
        distribution = ActionDistribution.from_head(self._spec, action_parameters[0], {})
        return (hidden, plan), distribution.sample(keys[1])


def play_lmp(data: Any, **settings: Any) -> PlayPolicy:
    """Train a goal-conditioned policy on play data.

    The loss is mean(-log p(action | observation, goal, plan)) + beta * KL(posterior || prior).
    Deviation from the paper: actions are Gaussian or categorical, not a mixture of logistics.

    Args:
        data: An episode (observations [steps or steps + 1, ...], actions [steps, ...]), a list of
            such episodes, or a Minari dataset, its directory or its local id.
        **settings: Fields of `PlayLMPConfig`.

    Returns:
        The trained policy.
    """
    config = PlayLMPConfig.from_settings(**settings)
    spec, dataset = play_dataset.load_play_dataset(data)
    stride = 1 + len(dataset.episode_end_indices) // _MAX_NORMALIZER_SAMPLES
    sample_observations = tree_take(dataset.observation, np.s_[::stride])
    preprocessor = ObservationPreprocessor.build(spec.observations, sample_observations)
    window = config.window
    posterior_indices = np.linspace(0, window, config.posterior_observation_count).astype(int)

    def compute_loss(
        networks: PlayLMPNetworks, data: tuple[ObservationPreprocessor, PlayDataset], key: Array
    ) -> Array:
        (preprocessor, dataset), keys = data, jax.random.split(key, 3)
        start_indices = dataset.start_indices[
            sample_indices(keys[0], config.batch_size, len(dataset.start_indices))
        ]
        # Goals are between window / 2 and window steps ahead.
        offset_reductions = sample_indices(keys[1], len(start_indices), window // 2 + 1).astype(int)
        goal_offsets = window - offset_reductions
        goal_indices = jnp.minimum(
            start_indices + goal_offsets, dataset.episode_end_indices[start_indices]
        )
        indices = jnp.minimum(start_indices + np.arange(window + 1)[:, None], goal_indices)
        embeddings = networks.torso(
            preprocessor(merge_leading_axes(tree_take(dataset.observation, indices)))
        )
        embeddings = embeddings.reshape(*indices.shape, -1)
        plan, kl_loss = jnp.zeros((len(start_indices), 0)), jnp.float32(0)
        if config.plan_size:
            posterior = networks.compute_posterior(embeddings[posterior_indices])
            plan = _sample_gaussian(posterior, keys[2])
            prior = networks.compute_prior(embeddings[0], embeddings[-1])
            kl_loss = config.beta * compute_kl_divergence(posterior, prior).mean()
        action_parameters = networks.compute_action_parameters(
            0 * embeddings[0], embeddings[:-1], embeddings[-1], plan
        )[0]
        is_valid = indices[:-1] < goal_indices
        actions = tree_take(dataset.action, indices[:-1])
        distribution = ActionDistribution.from_head(spec, action_parameters, {})
        log_probabilities = distribution.log_probability(actions)
        return kl_loss - (log_probabilities * is_valid).sum() / is_valid.sum()

    fit_arguments = config.updates, config.learning_rate, config.seed
    networks = fit_supervised(
        compute_loss,
        PlayLMPNetworks(preprocessor, spec, config),
        (preprocessor, dataset),
        *fit_arguments,
    )
    return PlayPolicy(spec, config, (preprocessor, networks))


def compute_kl_divergence(p: Gaussian, q: Gaussian) -> Array:
    """Return KL(p || q) of two diagonal Gaussians, summed over the last axis."""
    log_std_ratio, scaled_difference = p[1] - q[1], (p[0] - q[0]) * jnp.exp(-q[1])
    return ((jnp.exp(2 * log_std_ratio) + scaled_difference**2 - 1) / 2 - log_std_ratio).sum(-1)


def _parameterize_gaussian(head: Array) -> Gaussian:
    mean, raw_std = jnp.split(head, 2, -1)
    return mean, jnp.log(jax.nn.softplus(raw_std) + 1e-3)


def _sample_gaussian(gaussian: Gaussian, key: Array) -> Array:
    return gaussian[0] + jnp.exp(gaussian[1]) * jax.random.normal(key, gaussian[0].shape)
