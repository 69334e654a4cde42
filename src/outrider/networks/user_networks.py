"""The user's Equinox modules as parts of a built-in network."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np
from jax import Array

from outrider.core.errors import OutriderError

# Builds a module from (input_size, output_size, key).
type TorsoFactory = Callable[[int, int, Array], Any]


class UserCode:
    """A user's module or `TorsoFactory`, as a static value of a network's configuration.

    Modules are equal if they differ only in their parameters. A file stores only `name`.
    """

    def __init__(self, value: Any) -> None:
        self.value = value
        self.name = str(getattr(value, "__name__", type(value).__name__))
        self._structure = eqx.filter(value, eqx.is_inexact_array, inverse=True)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, UserCode):
            return NotImplemented
        if self.value is other.value:
            return True
        with jax.ensure_compile_time_eval():
            return bool(eqx.tree_equal(self._structure, other._structure))

    def __hash__(self) -> int:
        return hash(self.name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class UserNetwork(eqx.Module):
    """Applies a user's module to each row of a batch. Its only leaves are float32 parameters."""

    parameters: Any
    structure: UserCode = eqx.field(static=True)
    output_size: int = eqx.field(static=True)

    def __init__(self, role: str, module: Any, example_input: Any) -> None:
        """`example_input` is one unbatched input, and `role` names the module in errors."""
        description = f"The {role} {UserCode(module).name}"
        if not (isinstance(module, eqx.Module) and callable(module)):
            raise OutriderError(f"{description} must be a callable instance of equinox.Module.")
        parameters, structure = eqx.partition(module, eqx.is_inexact_array)
        self.parameters = jax.tree.map(lambda x: np.array(x, np.float32), parameters)
        self.structure = UserCode(structure)
        try:
            output = jax.eval_shape(lambda x: module(x), example_input)
        except Exception as error:  # the user's code may raise anything
            shapes = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", example_input)
            raise OutriderError(
                f"{description} failed on one unbatched input, {shapes}: {error!r:.300}"
            ) from error
        if len(getattr(output, "shape", ())) != 1 or output.dtype != np.float32:
            raise OutriderError(
                f"{description} must return one float32 vector per input, not {output}."
            )
        self.output_size = output.shape[0]

    def __call__(self, inputs: Any) -> Array:
        # NumPy parameters cannot be indexed by traced values.
        parameters = jax.tree.map(jax.numpy.asarray, self.parameters)
        module = eqx.combine(parameters, self.structure.value)
        outputs: Array = jax.vmap(lambda x: module(x))(inputs)
        return outputs


def build_user_torso(
    factory: TorsoFactory, input_size: int, output_size: int, rng: np.random.Generator
) -> UserNetwork:
    try:
        module = factory(input_size, output_size, jax.random.key(rng.integers(2**31)))
    except TypeError as error:
        raise OutriderError(
            "torso must be a class or function that builds a module from "
            f"(input_size, output_size, key): {error}"
        ) from error
    torso = UserNetwork("torso", module, np.zeros(input_size, np.float32))
    if torso.output_size != output_size:
        raise OutriderError(
            f"The torso {type(module).__name__} must return output_size={output_size} features, "
            f"the learner's width, not {torso.output_size}."
        )
    return torso
