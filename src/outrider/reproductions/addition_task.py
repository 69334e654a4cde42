"""The decimal addition task of TSCL: a GRU reads "a+b" in reverse and outputs the sum."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from outrider.core.compilation import jit
from outrider.networks.layers import GRU, Linear
from outrider.networks.optimizer import make_adam

_PLUS_TOKEN, _PAD_TOKEN, _HIDDEN_SIZE = 10, 11, 64
_OPTIMIZER = make_adam(0.004, max_grad_norm=1.0)


def sample_problems(
    digit_counts: np.ndarray, max_digits: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Sample sums of two numbers, encoded with the least significant digit first.

    `digit_counts` [...] is the length of each problem's operands. Returns the question tokens
    [..., 2 * max_digits + 1] and the answer digits [..., max_digits + 1].
    """
    a, b = rng.integers(10**digit_counts, size=(2, *digit_counts.shape))[..., None]
    index, digit_counts = np.arange(2 * max_digits + 1), digit_counts[..., None]
    second_operand_index = np.maximum(index - digit_counts - 1, 0)
    question = np.where(
        index < digit_counts, b // 10**index % 10, a // 10**second_operand_index % 10
    )
    question = np.where(
        index > 2 * digit_counts, _PAD_TOKEN, np.where(index == digit_counts, _PLUS_TOKEN, question)
    )
    answer = (a + b) // 10 ** index[: max_digits + 1] % 10
    return question.astype(np.int32), answer.astype(np.int32)


class AdditionModel:
    """A GRU that is trained on addition problems, with its optimizer state."""

    def __init__(self, max_digits: int, rng: np.random.Generator) -> None:
        embedding = Linear(_PAD_TOKEN + 1 + max_digits + 1, _HIDDEN_SIZE, rng, gain=4.0)
        params = (
            embedding,
            GRU(_HIDDEN_SIZE, rng),
            Linear(_HIDDEN_SIZE, _HIDDEN_SIZE, rng),
            Linear(_HIDDEN_SIZE, 10, rng),
        )
        self._state = params, _OPTIMIZER.init(params)

    def train_on_batches(self, questions: np.ndarray, answers: np.ndarray) -> None:
        """Take one gradient step per batch. Both arrays are [batch_count, batch_size, tokens]."""
        train, _ = _get_compiled_functions()
        self._state = train(self._state, (questions, answers))

    def check_answers(self, questions: np.ndarray, answers: np.ndarray) -> np.ndarray:
        """Return, for each question, whether every predicted digit is correct."""
        _, compute_logits = _get_compiled_functions()
        predictions = np.asarray(compute_logits(self._state[0], questions)).argmax(-1)
        return (predictions == answers).all(-1)


def _compute_logits(params: tuple[Any, ...], questions: Array) -> Array:
    """Return logits [batch_size, max_digits + 1, 10].

    After the question, the same GRU receives one distinct prompt token per output digit.
    """
    embedding, gru, hidden_layer, head = params
    prompts = jnp.tile(np.arange(_PAD_TOKEN + 1, len(embedding.weight)), (len(questions), 1))
    embedded_tokens = embedding(
        jax.nn.one_hot(jnp.hstack([questions, prompts]).T, len(embedding.weight))
    )
    is_first = jnp.zeros(embedded_tokens.shape[:2], bool)
    states = gru(0 * embedded_tokens[0], embedded_tokens, is_first)[questions.shape[1] :]
    return head(jax.nn.relu(hidden_layer(states))).swapaxes(0, 1)


@functools.cache
def _get_compiled_functions() -> tuple[Any, Any]:
    """Return the compiled training function and the compiled `_compute_logits`."""

    def train_step(state: Any, batch: tuple[Array, Array]) -> tuple[Any, None]:
        def compute_loss(params: Any) -> tuple[Array, None]:
            logits = _compute_logits(params, batch[0])
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean(), None

        return _OPTIMIZER.apply_gradient_step(compute_loss, *state)[:2], None

    train = jit(lambda state, batches: jax.lax.scan(train_step, state, batches)[0])
    return train, jit(_compute_logits)
