"""Mid-episode snapshots of a Gymnasium environment and its wrappers.

Snapshots are used only after `verify_restore` has validated them, and are never written to disk.
"""

import inspect
import io
import pickle
import random
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cloudpickle
import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from outrider.envs.adapters.atari import FastSeededReset
from outrider.envs.instances import SupervisedEnv

_SHARED_TYPES = (gymnasium.Env, gymnasium.Space, EnvSpec, types.ModuleType)
_SCALAR_TYPES = (int, float, str, np.generic, types.NoneType)
# Gymnasium's constant attributes.
_CONFIG_ATTRIBUTES = ("metadata", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs")
_SIMULATOR_MODULES = (
    "ale_py.",
    "nes_py._native",
    "mujoco.",
    "gymnasium.envs.mujoco.mujoco_rendering",
)

type AttributeKey = tuple[int, str]  # (layer depth, attribute name)


class EnvSnapshot(NamedTuple):
    plain_attributes: list[dict[str, Any]]  # each layer's scalars and arrays
    generator_states: list[dict[str, Any]]  # each layer's NumPy generator states
    pickled_attributes: bytes  # all other attributes
    simulator_states: list[Any]


class _SimulatorStateHooks(NamedTuple):
    save: Callable[[], Any]
    load: Callable[[Any], Any]


class EnvSnapshotter:
    """Saves and restores the attributes of every layer of `env`, which must have been reset.

    A layer is a wrapper or an environment. Known simulators use their native state API. With
    `use_state_hooks`, a layer that has `get_state()` and `set_state(state)` uses those.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], use_state_hooks: bool = True) -> None:
        self._layers = list(_iterate_layers(env, set()))
        uses_hooks = [use_state_hooks and _defines_state_hooks(layer) for layer in self._layers]
        self._simulator_hooks = [
            *filter(None, map(_find_simulator_hooks, self._layers, uses_hooks, strict=True))
        ]
        self._should_copy = [
            not (has_hooks or isinstance(layer, FastSeededReset | SupervisedEnv))
            for layer, has_hooks in zip(self._layers, uses_hooks, strict=True)
        ]
        # These objects are pickled by `AttributeKey`, which is the same in every instance.
        self._shared_objects: dict[AttributeKey, Any] = {(0, ""): env} | {
            (depth, name): value
            for depth, layer in enumerate(self._layers)
            for name, value in vars(layer).items()
            if name in _CONFIG_ATTRIBUTES or _is_shared(value)
        }
        self._keys_by_id = {
            id(value): attribute_key for attribute_key, value in self._shared_objects.items()
        }

    def save(self) -> EnvSnapshot:
        plain_attributes: list[Any] = [{} for _ in self._layers]
        generator_states: list[Any] = [{} for _ in self._layers]
        object_attributes: list[Any] = [{} for _ in self._layers]
        for depth, layer in enumerate(self._layers):
            for name, value in vars(layer).items():
                if isinstance(value, np.random.Generator):
                    generator_states[depth][name] = value.bit_generator.state
                elif self._should_copy[depth] and (depth, name) not in self._shared_objects:
                    destination = plain_attributes if _is_plain(value) else object_attributes
                    destination[depth][name] = _copy_if_array(value)
        buffer = io.BytesIO()
        _Pickler(buffer, self._keys_by_id).dump(object_attributes)
        simulator_states = [hooks.save() for hooks in self._simulator_hooks]
        return EnvSnapshot(plain_attributes, generator_states, buffer.getvalue(), simulator_states)

    def load(self, snapshot: EnvSnapshot) -> None:
        for layer in self._layers:
            if isinstance(layer, SupervisedEnv):
                layer.mark_restored()
        for hooks, state in zip(self._simulator_hooks, snapshot.simulator_states, strict=True):
            hooks.load(state)
        object_attributes = _Unpickler(snapshot.pickled_attributes, self._shared_objects).load()
        for depth, layer in enumerate(self._layers):
            attributes = vars(layer)
            saved = object_attributes[depth] | {
                name: _copy_if_array(value)
                for name, value in snapshot.plain_attributes[depth].items()
            }
            for name, state in snapshot.generator_states[depth].items():
                saved[name] = attributes.get(name) or np.random.default_rng()
                saved[name].bit_generator.state = state
            if self._should_copy[depth]:
                for name in attributes.keys() - saved.keys():
                    if (depth, name) not in self._shared_objects:
                        del attributes[name]  # it was created after the snapshot's step
            attributes.update(saved)


def has_state_hooks(env: gymnasium.Env[Any, Any]) -> bool:
    return any(map(_defines_state_hooks, _iterate_layers(env, set())))


def reseed_env(env: gymnasium.Env[Any, Any], seed: int) -> None:
    """Reseed every RNG in `env`, changing the randomness of the rest of the episode."""
    values = (value for layer in _iterate_layers(env, set()) for value in vars(layer).values())
    for index, value in enumerate(values):
        if isinstance(value, np.random.Generator):
            value.bit_generator.state = type(value.bit_generator)([seed, index]).state
        elif isinstance(value, np.random.RandomState | random.Random):
            value.seed((seed + index) % 2**32)
    if hasattr(env.unwrapped, "reseed"):
        env.unwrapped.reseed(seed)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, keys_by_id: dict[int, AttributeKey]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._keys_by_id = keys_by_id

    def reducer_override(self, value: Any) -> Any:
        if attribute_key := self._keys_by_id.get(id(value)):
            return _resolve_shared_object, (attribute_key,)
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, shared_objects: dict[AttributeKey, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._shared_objects = shared_objects

    def find_class(self, module: str, name: str) -> Any:
        resolved = super().find_class(module, name)
        return self._shared_objects.__getitem__ if resolved is _resolve_shared_object else resolved


def _resolve_shared_object(attribute_key: AttributeKey) -> Any:
    raise pickle.UnpicklingError("Only an EnvSnapshotter can load this snapshot.")


def _iterate_layers(env: Any, visited_ids: set[int]) -> Iterator[Any]:
    visited_ids.add(id(env))
    yield env
    for value in vars(env).values():
        if isinstance(value, gymnasium.Env) and id(value) not in visited_ids:
            yield from _iterate_layers(value, visited_ids)


def _defines_state_hooks(layer: Any) -> bool:
    """Check the signatures too: MuJoCo envs inherit an unrelated `set_state(qpos, qvel)`."""
    try:
        inspect.signature(type(layer).get_state).bind(layer)
        inspect.signature(type(layer).set_state).bind(layer, None)
    except AttributeError, TypeError, ValueError:
        return False
    return True


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(isinstance(item, _SCALAR_TYPES) for item in value)
    return isinstance(value, _SCALAR_TYPES) or (type(value) is np.ndarray and value.dtype != object)


def _copy_if_array(value: Any) -> Any:
    return value.copy() if type(value) is np.ndarray else value


def _is_shared(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(_is_emulator_view(item) for item in value)
    # Only closures and lambdas are shared; a named function may be rebound.
    if isinstance(value, types.FunctionType | type):
        return "<" in value.__qualname__
    is_simulator = type(value).__module__.startswith(_SIMULATOR_MODULES)
    return is_simulator or isinstance(value, _SHARED_TYPES) or _is_emulator_view(value)


def _is_emulator_view(value: Any) -> bool:
    """Return whether `value` is a view of emulator memory, from which a copy would be detached."""
    if not isinstance(value, np.ndarray):
        return False
    return _is_emulator_view(value.base) or type(value.base).__module__.startswith("nes_py.")


def _find_simulator_hooks(layer: Any, has_hooks: bool) -> _SimulatorStateHooks | None:
    if has_hooks:
        return _SimulatorStateHooks(
            lambda: cloudpickle.dumps(layer.get_state()),
            lambda state: layer.set_state(pickle.loads(state)),
        )
    packages = {name: type(value).__module__.split(".")[0] for name, value in vars(layer).items()}
    if packages.get("ale") == "ale_py":
        # Exclude the RNG: sticky actions also depend on the last action, which ALE does not save.
        return _SimulatorStateHooks(layer.ale.cloneState, layer.ale.restoreState)
    if packages.get("_env") == "nes_py":
        return _SimulatorStateHooks(layer.dump_state, layer.load_state)
    return _make_mujoco_hooks(layer.model, layer.data) if packages.get("data") == "mujoco" else None


def _make_mujoco_hooks(model: Any, data: Any) -> _SimulatorStateHooks:
    import mujoco

    state_signature = mujoco.mjtState.mjSTATE_INTEGRATION
    # After a step these arrays lag the state, and environments read them before the next step.
    derived_arrays = (data.xpos, data.xquat, data.xipos, data.site_xpos)

    def save_state() -> list[np.ndarray]:
        state = np.empty(mujoco.mj_stateSize(model, state_signature))
        mujoco.mj_getState(model, data, state, state_signature)
        return [state, *map(np.copy, derived_arrays)]

    def load_state(saved: list[np.ndarray]) -> None:
        mujoco.mj_setState(model, data, saved[0], state_signature)
        mujoco.mj_forward(model, data)
        # Restore the solver's warm start.
        mujoco.mj_setState(model, data, saved[0], state_signature)
        for array, values in zip(derived_arrays, saved[1:], strict=True):
            array[:] = values

    return _SimulatorStateHooks(save_state, load_state)
