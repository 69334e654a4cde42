"""The trained policy that a run returns, and its batched form for evaluation."""

import dataclasses
import functools
import math
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from outrider.core.compilation import AsyncCompiledFunction, jit
from outrider.core.errors import OutriderError
from outrider.core.frame_preprocessing import preprocess_frame
from outrider.core.hashing import mix_bits
from outrider.core.interfaces import PolicyModel
from outrider.core.pytrees import have_same_shapes, tree_where
from outrider.core.spaces import ArraySpec, EnvironmentSpec, unflatten_paths
from outrider.core.text import tokenize_text
from outrider.core.types import ACTION_MASK_KEY, Action, ArrayLike, Observation, TimeStep
from outrider.envs.masks import find_mask, flatten_mask
from outrider.envs.observations import ObservationReader
from outrider.evaluation.rollouts import get_max_num_envs
from outrider.storage import checkpoint
from outrider.storage.policy_models import (
    UserModel,
    check_policy_model,
    describe_policy_model,
    get_input_spec,
    parse_user_models,
    read_policy_model,
)

_GOLDEN_RATIO_UINT32 = np.uint32(0x9E3779B9)


class PolicyState(NamedTuple):
    """The state of `Policy.step` for a batch of episodes.

    Attributes:
        hidden_state: Recurrent state, [batch, carry_size].
        seeds: Sampling seed of each episode, [batch] uint32.
        elapsed_steps: Steps taken in each episode, [batch] uint32.
        frame_stacks: Recent frames, [batch, stack, ...], of each field that the policy
            preprocesses.
    """

    hidden_state: ArrayLike
    seeds: ArrayLike
    elapsed_steps: ArrayLike
    frame_stacks: Observation


class Policy:
    """Maps raw environment observations to valid actions. It does not need the environment.

    Attributes:
        policy_model: The trained model.
        greedy: Whether to take the most probable action instead of sampling.
    """

    def __init__(self, policy_model: PolicyModel, greedy: bool) -> None:
        self.policy_model, self.greedy = policy_model, greedy
        self._mask_field = policy_model.spec.get_extra_field(ACTION_MASK_KEY)
        self._reader = ObservationReader(get_input_spec(policy_model), {})
        self._device_model = jax.device_put(policy_model)
        self._leaves, treedef = jax.tree.flatten(self._device_model)
        self._step = _get_jitted_step(treedef)
        self.reset()

    def reset(self, seed: int | None = None) -> None:
        """Clear the episode state. Call this at the start of each episode.

        Args:
            seed: Determines the actions of a policy that samples. Random if None.
        """
        seeds = [np.random.default_rng().integers(2**32) if seed is None else seed]
        self._state = self.start(seeds)._replace(frame_stacks={})
        self._frame_stacks: Observation = {}  # kept on the host
        self._is_first_step = True

    def __call__(
        self,
        observation: Any,
        reward: float | None = None,
        info: dict[str, Any] | None = None,
        action_mask: Any = None,
    ) -> Any:
        """Return the action for one observation, and advance the episode state.

        A policy trained with action masks needs a mask in `info`, `observation` or `action_mask`.

        Args:
            observation: An unbatched observation from `env.reset` or `env.step`.
            reward: The reward returned with `observation`. After an episode's first step, it is
                required if the policy was trained with `use_previous_reward`.
            info: The info dictionary returned with `observation`.
            action_mask: The valid actions. Takes precedence over a mask in `info` or `observation`.

        Returns:
            An element of the environment's action space.
        """
        spec = self._reader.spec
        reward = self._get_reward(reward, is_optional=self._is_first_step)
        batch = spec.make_zero_observation(1)
        mask = self._get_mask(observation, info, action_mask, self._is_first_step)
        if mask is not None:
            batch[ACTION_MASK_KEY] = flatten_mask(spec, mask)[None]
        self._frame_stacks = self._reader.read_into(batch, 0, observation, {}, self._frame_stacks)
        self._is_first_step = False
        self._state, action = self._step(
            self._leaves,
            self._state,
            batch,
            np.full(1, reward, np.float32),
            np.array([self.greedy]),
        )
        return spec.to_env_actions(Action(*map(np.asarray, action)))[0]

    def start(self, seeds: Any) -> PolicyState:
        """Return the initial state for `step`.

        Args:
            seeds: One sampling seed per episode, [batch].
        """
        hidden_state = np.zeros((len(seeds), self.policy_model.carry_size), np.float32)
        seeds, spec = np.asarray(seeds).astype(np.uint32), self._reader.spec
        zero_observation = spec.make_zero_observation(len(seeds))
        frame_stacks = {
            field.name: zero_observation[field.name]
            for field in spec.observations
            if field.raw_shape
        }
        return PolicyState(hidden_state, seeds, np.zeros_like(seeds), frame_stacks)

    def step(
        self,
        state: PolicyState,
        observation: Any,
        reward: Any = None,
        info: dict[str, Any] | None = None,
        action_mask: Any = None,
    ) -> tuple[PolicyState, Any]:
        """Compute a batch of actions as a pure function, which `jax.jit` accepts.

        Args:
            state: The result of `start` or of the previous `step`.
            observation: Raw observations. Every array has a leading batch axis. A text field is a
                sequence of strings, or inside `jax.jit` its result from `tokenize`.
            reward: The rewards returned with `observation`, [batch] or a scalar. Required if the
                policy was trained with `use_previous_reward`.
            info: The batched info dictionary, which may hold the action mask.
            action_mask: The valid actions, with a leading batch axis.

        Returns:
            The next state, and the actions with a leading batch axis.
        """
        spec, batch_size = self._reader.spec, len(state.seeds)
        observation_arrays = self.tokenize(observation)
        batch = {
            field.name: jnp.asarray(
                field.subtract_origin(field.get_value(observation_arrays)), field.storage_dtype
            )
            for field in spec.policy_fields
        }
        for field in spec.policy_fields:
            if batch[field.name].size != batch_size * math.prod(field.env_shape):
                raise OutriderError(
                    f"The observation field {field.name!r} should have shape "
                    f"{(batch_size, *field.env_shape)}, not {batch[field.name].shape}."
                )
        frame_stacks = {
            field.name: _push_frame(field, batch[field.name], state)
            for field in spec.observations
            if field.raw_shape
        }
        if (mask := self._get_mask(observation, info, action_mask, True)) is not None:
            batch[ACTION_MASK_KEY] = flatten_mask(spec, mask, (batch_size,), jnp)
        rewards = jnp.full(batch_size, self._get_reward(reward, is_optional=False), jnp.float32)
        is_greedy = np.full(batch_size, self.greedy)
        state, action = _step(self._device_model, state, batch | frame_stacks, rewards, is_greedy)
        env_action = spec.nest_action(spec.to_action_arrays(action))
        return state._replace(frame_stacks=frame_stacks), env_action

    def tokenize(self, observation: Any) -> Any:
        """Replace the strings of each text field that the policy reads by their tokens.

        Args:
            observation: Raw observations, with or without a leading batch axis.

        Returns:
            The fields that the policy reads, in the same structure. Tokens are int32 [..., words].
        """
        entries = []
        for field in self._reader.spec.policy_fields:
            value = field.get_value(observation)
            entries.append(
                (field.path, _tokenize_field(field, value) if field.kind == "text" else value)
            )
        return unflatten_paths(entries)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the policy as one file, which `outrider.load` reads.

        Args:
            path: The file to write.
        """
        self.save_with_header(path, {})

    def save_with_header(self, path: str | PathLike[str], extra_header: dict[str, Any]) -> None:
        """Like `save`, and also store `extra_header` in the file's JSON header."""
        header = {
            **extra_header,
            "spec": dataclasses.asdict(self.policy_model.spec),
            "model": describe_policy_model(self.policy_model),
            "greedy": self.greedy,
        }
        checkpoint.save_arrays(path, "policy", self.policy_model, header)

    @classmethod
    def load(cls, path: Path, *user_models: UserModel | None) -> Policy:
        """Read the file at `path`, which `save` wrote. `user_models` are the user's code."""
        user_code = parse_user_models(user_models)
        with closing(checkpoint.CheckpointReader(path, "policy")) as reader:
            header = reader.header
            spec = EnvironmentSpec.from_json(header["spec"])
            policy_model = read_policy_model(reader, spec, header["model"], user_code)
        return cls(policy_model, header["greedy"])

    def _get_reward(self, reward: Any, is_optional: bool) -> Any:
        if reward is None and self.policy_model.requires_reward and not is_optional:
            raise OutriderError(
                "This policy's input includes the previous reward. Pass the reward that was "
                "returned with the observation as reward=."
            )
        return 0.0 if reward is None else reward

    def _get_mask(self, observation: Any, info: Any, mask: Any, may_be_first_step: bool) -> Any:
        """Return the mask, or None if all actions are valid. Raise if a required one is absent."""
        if self._mask_field is None:
            return None
        if mask is None:
            mask = find_mask(observation, info or {})
        mask_source = self._mask_field.mask_source
        is_optional = mask_source == "some_info" or (
            mask_source == "step_info" and may_be_first_step
        )
        if mask is None and (info is None or not is_optional):
            argument = "action_mask=env.action_masks()" if mask_source == "method" else "info=info"
            raise OutriderError(
                "This policy was trained with action masks, but none was passed. Pass the "
                f"environment's mask, as in policy(observation, {argument})."
            )
        return mask


class EvaluationPolicy:
    """The `BatchPolicy` of a `PolicyModel`. It selects the same actions as `Policy`."""

    def __init__(
        self, policy_model: PolicyModel, compiled_step: AsyncCompiledFunction | None = None
    ) -> None:
        if compiled_step is None:
            check_policy_model(policy_model)
        self.policy_model = policy_model
        self._leaves, treedef = jax.tree.flatten(jax.device_put(policy_model))
        batch_size = get_max_num_envs(policy_model.spec)
        self._hidden_state = np.zeros((batch_size, policy_model.carry_size), np.float32)
        zeros = np.zeros(batch_size, np.uint32)
        self._step = compiled_step or AsyncCompiledFunction(
            functools.partial(_flat_step, treedef),
            self._leaves,
            PolicyState(self._hidden_state, zeros, zeros, {}),
            policy_model.spec.make_zero_observation(batch_size),
            zeros.astype(np.float32),
            zeros.astype(bool),
        )

    def wait_until_compiled(self) -> None:
        self._step.wait_until_compiled()

    def with_model(self, policy_model: PolicyModel) -> EvaluationPolicy:
        is_compatible = have_same_shapes(policy_model, self.policy_model)
        return EvaluationPolicy(policy_model, self._step if is_compatible else None)

    def act(
        self,
        timestep: TimeStep,
        seeds: np.ndarray,
        elapsed_steps: np.ndarray,
        is_greedy: np.ndarray,
    ) -> Action:
        state = PolicyState(self._hidden_state, seeds, elapsed_steps, {})
        state, action = self._step(
            self._leaves, state, timestep.observation, timestep.reward, is_greedy
        )
        self._hidden_state = state.hidden_state
        return Action(np.asarray(action.discrete), np.asarray(action.continuous))


def _step(
    policy_model: PolicyModel,
    state: PolicyState,
    observation: Any,
    reward: ArrayLike,
    is_greedy: ArrayLike,
) -> tuple[PolicyState, Action]:
    def sample_uniform(sample_count: int) -> jax.Array:
        """Sample by hashing instead of with `jax.random`, so that exported policies match."""
        step_hash = mix_bits(mix_bits(~state.seeds) + state.elapsed_steps * _GOLDEN_RATIO_UINT32)
        bits = mix_bits(
            step_hash[:, None]
            + np.arange(1, sample_count + 1, dtype=np.uint32) * _GOLDEN_RATIO_UINT32
        )
        return ((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-23

    timestep = TimeStep(observation, reward, state.elapsed_steps == 0)
    carry = jnp.where(timestep.first[:, None], 0.0, state.hidden_state)
    carry, action = policy_model.step(carry, timestep, is_greedy, sample_uniform)
    return state._replace(hidden_state=carry, elapsed_steps=state.elapsed_steps + 1), action


def _tokenize_field(field: ArraySpec, value: Any) -> Any:
    if isinstance(value, jax.Array) or (values := np.asarray(value)).dtype.kind in "iu":
        return value
    try:
        tokens = [tokenize_text(text, field.size) for text in values.flat]
    except TypeError as error:
        raise OutriderError(f"The observation field {field.name!r} is text: {error}.") from None
    return np.reshape(tokens, (*values.shape, field.size))


def _push_frame(field: ArraySpec, raw_frame: ArrayLike, state: PolicyState) -> ArrayLike:
    """Preprocess and stack a batch of frames, as `ObservationReader` does on the host."""
    frame = preprocess_frame(field, raw_frame)[:, None]
    shifted = jnp.concatenate([state.frame_stacks[field.name][:, 1:], frame], 1)
    return tree_where(state.elapsed_steps == 0, frame, shifted)


def _flat_step(treedef: Any, leaves: list[Any], *arguments: Any) -> tuple[PolicyState, Action]:
    return _step(treedef.unflatten(leaves), *arguments)


@functools.lru_cache(16)
def _get_jitted_step(treedef: Any) -> Any:
    return jit(functools.partial(_flat_step, treedef))
