"""Weight noise for `DQN`, which makes exploration consistent across states."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.interfaces import Component, InitContext
from outrider.core.types import ArrayLike
from outrider.core.validation import Fraction, PositiveFloat
from outrider.networks.layers import Linear

Layer = Callable[[Array], Array]

_NOISE_POOL_SIZE = 2**16


class NoisyLinear(NamedTuple):
    """A linear layer with per-sample weights W + sigma * outer(input_noise, output_noise).

    Two matrix products apply these weights without materializing them (Wen et al., 2018).
    """

    layer: Linear
    sigma: Array  # [inputs + 1, outputs]; the last row applies to the bias
    input_noise: Array  # [batch, inputs]
    output_noise: Array  # [batch, outputs]

    def __call__(self, inputs: Array) -> Array:
        outputs = self.layer(inputs)
        perturbation = (inputs * self.input_noise) @ self.sigma[:-1] + self.sigma[-1]
        return outputs + perturbation * self.output_noise


class WeightNoise(Component):
    """Base of the components that perturb a Q-network's layers."""

    def init(self, layers: list[Linear]) -> list[np.ndarray]:
        """Return the noise parameters, which are trained with the network."""
        return []

    def init_carry(self, context: InitContext) -> Any:
        return ()

    def perturb_for_update(
        self, layers: list[Linear], noise_params: list[Array], key: Array
    ) -> list[Layer]:
        """Return the layers for one forward pass of an update."""
        return list(layers)

    @abstractmethod
    def perturb_for_acting(
        self,
        layers: list[Linear],
        noise_params: list[Array],
        carry: Any,
        is_first: Array,
        get_greedy_actions: Callable[[list[Layer]], Array],
        key: Array,
    ) -> tuple[Any, list[Layer]]:
        """Return (carry, layers). `get_greedy_actions` maps layers to actions [num_envs]."""


class NoisyNets(WeightNoise):
    """Factorized Gaussian noise with a learned sigma per weight (Fortunato et al., 2018).

    The weights are W + sigma * outer(f(e), f(e')), where f(e) = sign(e) * sqrt(|e|). Noise is
    sampled for each environment at every step, and once per batch in each forward pass of an
    update.

    Attributes:
        initial_sigma: Each layer's sigma is initialized to initial_sigma / sqrt(input size).
    """

    initial_sigma: PositiveFloat = 0.5

    def init(self, layers: list[Linear]) -> list[np.ndarray]:
        shapes = [layer.weight.shape for layer in layers]
        return [
            np.full((input_size + 1, output_size), self.initial_sigma / input_size**0.5, np.float32)
            for input_size, output_size in shapes
        ]

    def perturb_for_update(
        self, layers: list[Linear], noise_params: list[Array], key: Array, sample_count: int = 1
    ) -> list[Layer]:
        pool_offsets = _sample_pool_offsets(key, sample_count)
        return _make_noisy_layers(layers, noise_params, pool_offsets, power=0.5)

    def perturb_for_acting(
        self,
        layers: list[Linear],
        noise_params: list[Array],
        carry: Any,
        is_first: Array,
        get_greedy_actions: Callable[[list[Layer]], Array],
        key: Array,
    ) -> tuple[Any, list[Layer]]:
        return carry, self.perturb_for_update(layers, noise_params, key, len(is_first))


class ParameterNoiseCarry(NamedTuple):
    """The perturbation of each environment. All fields are [num_envs]."""

    seed: ArrayLike
    scale: ArrayLike  # of the current episode
    next_scale: ArrayLike  # of the next episode


class ParameterNoise(WeightNoise):
    """Adaptive Gaussian weight noise that is fixed for an episode (Plappert et al., 2018).

    Deviations from the paper: the scale adapts to the fraction of changed actions, because the
    paper's divergence between softmax policies depends on the reward scale. The noise is divided by
    sqrt(input size) instead of using layer normalization. An episode's noise is one fixed Gaussian
    matrix with random sign flips of its rows and columns.

    Attributes:
        target_action_change: Target fraction of greedy actions that the noise changes.
        initial_scale: Noise scale at the start of training.
        adaptation_rate: Step size of the log scale, per environment step.
    """

    target_action_change: Fraction = 0.2
    initial_scale: PositiveFloat = 0.1
    adaptation_rate: PositiveFloat = 0.02

    def init_carry(self, context: InitContext) -> ParameterNoiseCarry:
        scale = np.full(context.num_envs, self.initial_scale, np.float32)
        return ParameterNoiseCarry(np.zeros(context.num_envs, np.int32), scale, scale)

    def perturb_for_acting(
        self,
        layers: list[Linear],
        noise_params: list[Array],
        carry: ParameterNoiseCarry,
        is_first: Array,
        get_greedy_actions: Callable[[list[Layer]], Array],
        key: Array,
    ) -> tuple[ParameterNoiseCarry, list[Layer]]:
        rng = np.random.default_rng(0)
        shapes = [layer.weight.shape for layer in layers]
        base_noise = [
            jnp.asarray(rng.normal(0, input_size**-0.5, (input_size + 1, output_size)), jnp.float32)
            for input_size, output_size in shapes
        ]

        def perturb_layers(seed: Array, scale: Array) -> list[Layer]:
            noisy_layers = _make_noisy_layers(layers, base_noise, seed, power=0.0)
            return [
                layer._replace(output_noise=layer.output_noise * scale[:, None])
                for layer in noisy_layers
            ]

        # Measure with new noise at `next_scale`, since the episode's noise lags by an episode.
        new_seed = _sample_pool_offsets(key, len(is_first))
        noisy_actions = get_greedy_actions(perturb_layers(new_seed, carry.next_scale))
        is_action_changed = noisy_actions != get_greedy_actions(list(layers))
        change_deficit = self.target_action_change - is_action_changed.mean()
        scale_factor = jnp.exp(self.adaptation_rate * change_deficit)
        next_scale = (carry.next_scale * scale_factor).clip(1e-6, 10)
        seed = jnp.where(is_first, new_seed, carry.seed)
        scale = jnp.where(is_first, next_scale, carry.scale)
        return ParameterNoiseCarry(seed, scale, next_scale), perturb_layers(seed, scale)


def _sample_pool_offsets(key: Array, sample_count: int) -> Array:
    return (jax.random.uniform(key, (sample_count,)) * _NOISE_POOL_SIZE).astype(jnp.int32)


def _make_noisy_layers(
    layers: list[Linear], sigmas: list[Array], pool_offsets: Array, power: float
) -> list[Any]:
    """Return noisy layers with factors sign(e) * |e| ** power.

    Each sample reads e as a slice of a fixed pool of normal values, starting at its pool offset.
    This is much faster than generating new values for each sample of each update.
    """
    sizes = [size for layer in layers for size in layer.weight.shape]
    pool_size = _NOISE_POOL_SIZE + sum(sizes)
    normal_samples = np.random.default_rng(1).standard_normal(pool_size, np.float32)
    pool = jnp.asarray(np.sign(normal_samples) * np.abs(normal_samples) ** power)
    slices = jax.vmap(lambda x: jax.lax.dynamic_slice_in_dim(pool, x, sum(sizes)))(pool_offsets)
    factors = jnp.split(slices, np.cumsum(sizes)[:-1], -1)
    return list(map(NoisyLinear, layers, sigmas, factors[::2], factors[1::2], strict=True))
