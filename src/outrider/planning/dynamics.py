"""A Gaussian process model of the one-step change in each observation feature.

The kernel is an RBF kernel with one lengthscale per input, plus a linear kernel. The model is
fitted on the host in float64 and evaluated in compiled code. K is the Gram matrix.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.interfaces import Component
from outrider.core.types import ArrayLike
from outrider.core.validation import NonNegativeFloat, PositiveInt

_MIN_NOISE_VARIANCE = 1e-4  # relative to a target variance of 1


class DynamicsConfig(Component):
    """Settings of the Gaussian process's hyperparameter fit.

    Attributes:
        tuning_sample_count: Maximum number of transitions that the hyperparameters are fitted to.
        tuning_iterations: L-BFGS iterations per output.
        hyperprior_precision: Precision of each log hyperparameter's Gaussian prior, around its
            initial value.
    """

    tuning_sample_count: PositiveInt = 128
    tuning_iterations: PositiveInt = 20
    hyperprior_precision: NonNegativeFloat = 0.25


class GaussianProcessDynamics(NamedTuple):
    input_mean: ArrayLike  # [inputs]: concatenated observation and action
    input_std: ArrayLike
    output_scale: ArrayLike  # [outputs]: root mean square of the deltas
    log_hyperparameters: ArrayLike  # [outputs, inputs + 3]: see `_compute_gram_terms`
    training_inputs: ArrayLike  # [capacity, inputs], standardized
    weights: ArrayLike  # [outputs, capacity]: K^-1 y
    inverse_cholesky: ArrayLike  # [outputs, capacity, capacity]: L^-1, where K = L L^T

    @classmethod
    def fit(
        cls, inputs: np.ndarray, deltas: np.ndarray, capacity: int, config: DynamicsConfig
    ) -> GaussianProcessDynamics:
        """Fit `inputs` [samples, inputs] to `deltas` [samples, outputs].

        If there are more than `capacity` samples, they are subsampled evenly.
        """
        from scipy import linalg

        mean, std = inputs.mean(0), inputs.std(0)
        std = np.where(std > 1e-6 * np.abs(mean), std, 1.0)
        output_scale = np.sqrt((deltas**2).mean(0))
        x, y = (inputs - mean) / std, deltas / np.where(output_scale > 0, output_scale, 1.0)
        tuning_indices = _get_evenly_spaced_indices(len(x), config.tuning_sample_count)
        training_indices = _get_evenly_spaced_indices(len(x), capacity)
        tuning_x, training_x = x[tuning_indices], x[training_indices]
        log_hyperparameters = np.array(
            [_fit_hyperparameters(tuning_x, targets, config) for targets in y[tuning_indices].T]
        )
        training_inputs, sample_count = np.zeros((capacity, x.shape[1])), len(training_indices)
        weights = np.zeros((len(output_scale), capacity))
        inverse_cholesky = np.zeros((len(output_scale), capacity, capacity))
        training_inputs[:sample_count] = training_x
        for output_index, output_hyperparameters in enumerate(log_hyperparameters):
            cholesky = np.linalg.cholesky(
                sum(_compute_gram_terms(output_hyperparameters, training_x))
            )
            inverse = linalg.solve_triangular(cholesky, np.eye(sample_count), lower=True)
            inverse_cholesky[output_index, :sample_count, :sample_count] = inverse
            targets = y[training_indices, output_index]
            weights[output_index, :sample_count] = inverse.T @ (inverse @ targets)
        arrays = (
            mean,
            std,
            output_scale,
            log_hyperparameters,
            training_inputs,
            weights,
            inverse_cholesky,
        )
        return cls(*(array.astype(np.float32) for array in arrays))

    def step(self, observation: Array, action: Array) -> Array:
        kernel, _ = self._compute_kernel(observation, action)
        return observation + self.output_scale * (kernel * self.weights).sum(-1)

    def predict_variance(self, observations: Array, actions: Array) -> Array:
        """Return the posterior variance [time, outputs] of each next observation."""
        kernel, prior_variance = self._compute_kernel(observations, actions)
        whitened_kernel = jnp.einsum("oij,toj->toi", self.inverse_cholesky, kernel)
        explained_variance = (whitened_kernel**2).sum(-1)
        return self.output_scale**2 * jnp.maximum(prior_variance - explained_variance, 0)

    def _compute_kernel(self, observation: Array, action: Array) -> tuple[Array, Array]:
        """Return k(x, training_inputs) [..., outputs, capacity] and k(x, x) [..., outputs]."""
        x = (jnp.concatenate([observation, action], -1) - self.input_mean) / self.input_std
        hyperparameters = jnp.exp(self.log_hyperparameters)
        *_, rbf_variance, linear_variance, _ = hyperparameters.T
        squared_distances = (
            hyperparameters[:, :-3] ** -2 @ (x[..., None] - self.training_inputs.T) ** 2
        )
        kernel = rbf_variance[:, None] * jnp.exp(-squared_distances / 2)
        kernel += linear_variance[:, None] * (1 + x @ self.training_inputs.T)[..., None, :]
        return kernel, rbf_variance + linear_variance * (1 + (x**2).sum(-1, keepdims=True))


def _compute_gram_terms(log_hyperparameters: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the RBF, linear and noise terms of K, each [samples, samples].

    `log_hyperparameters` holds the log lengthscales, followed by the 3 terms' log variances.
    """
    *lengthscales, rbf_variance, linear_variance, noise_variance = np.exp(log_hyperparameters)
    scaled_x = x / lengthscales
    half_squared_norms = (scaled_x**2).sum(-1) / 2
    rbf = np.exp(scaled_x @ scaled_x.T - half_squared_norms - half_squared_norms[:, None])
    return rbf_variance * rbf, linear_variance * (1 + x @ x.T), noise_variance * np.eye(len(x))


def compute_negative_log_likelihood(
    log_hyperparameters: np.ndarray, x: np.ndarray, y: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return -log p(y | x) up to a constant, and its gradient in `log_hyperparameters`."""
    from scipy import linalg

    terms = _compute_gram_terms(log_hyperparameters, x)
    cholesky = linalg.cho_factor(sum(terms), lower=True, check_finite=False)
    inverse = linalg.cho_solve(cholesky, np.eye(len(x)), check_finite=False)
    weights = inverse @ y
    gram_gradient = (inverse - np.outer(weights, weights)) / 2
    rbf_gradient, scaled_x = gram_gradient * terms[0], x / np.exp(log_hyperparameters[:-3])
    lengthscale_gradient = 2 * (
        rbf_gradient.sum(0) @ scaled_x**2 - (scaled_x * (rbf_gradient @ scaled_x)).sum(0)
    )
    value = y @ weights / 2 + np.log(np.diag(cholesky[0])).sum()
    return value, np.append(lengthscale_gradient, [(gram_gradient * term).sum() for term in terms])


def _fit_hyperparameters(x: np.ndarray, y: np.ndarray, config: DynamicsConfig) -> np.ndarray:
    from scipy import optimize

    precision, options = config.hyperprior_precision, {"maxiter": config.tuning_iterations}
    initial = np.log([*[x.shape[1] ** 0.5] * x.shape[1], 1, 0.1, 0.01])
    bounds = [(-2, 6)] * x.shape[1] + [(-8, 3), (-8, 2), (np.log(_MIN_NOISE_VARIANCE), 1)]

    def compute_loss(log_hyperparameters: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = compute_negative_log_likelihood(log_hyperparameters, x, y)
        offset = log_hyperparameters - initial
        return value + precision * offset @ offset / 2, gradient + precision * offset

    return optimize.minimize(compute_loss, initial, jac=True, bounds=bounds, options=options).x


def _get_evenly_spaced_indices(count: int, max_count: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, max_count)).round().astype(int)
