"""Seeded Atari resets that take 5 ms instead of 90 ms and give identical episodes."""

import copy
import struct
from typing import Any

import gymnasium
import numpy as np

_LENGTH_OFFSET = 24  # byte offset of the emulator section's length in a serialized state


class FastSeededReset(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Avoids the ROM reload that ALE performs on a seeded reset, which costs about 300 steps.

    The seed affects only the sticky-action RNG. The first initial state is therefore cached, and
    later resets restore it with the RNG state for their own seed. If the game's reset draws from
    that RNG, or its state has another serialization format, every reset is delegated to ALE.
    """

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self._cached_reset: tuple[bytes, bytes, Any, dict[str, Any]] | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        from ale_py import ALEState

        atari_env: Any = self.unwrapped
        if seed is None or self._cached_reset is None:
            observation, info = self.env.reset(seed=seed, options=options)
            if seed is not None:
                state = atari_env.ale.cloneState(include_rng=True).serialize()
                rng_bytes = _serialize_rng(info["seeds"][1])
                if rng_bytes in state and _read_length(state) == len(state) - _LENGTH_OFFSET - 12:
                    self._cached_reset = state, rng_bytes, *copy.deepcopy((observation, info))
            return observation, info
        state, old_rng_bytes, observation, info = self._cached_reset
        self.env.reset()  # a serialized state lacks the last action and the wrappers' step counters
        seeds = atari_env.seed_game(seed)
        new_rng_bytes = _serialize_rng(seeds[1])
        patched_state = bytearray(state.replace(old_rng_bytes, new_rng_bytes))
        length = _read_length(state) + len(new_rng_bytes) - len(old_rng_bytes)
        struct.pack_into("<i", patched_state, _LENGTH_OFFSET, length)
        atari_env.ale.restoreState(ALEState(bytes(patched_state)))
        return observation.copy(), {**info, "seeds": seeds}


def get_atari_time_limit(env: gymnasium.Env[Any, Any]) -> int | None:
    """Return the step limit that ALE enforces without a `TimeLimit`, or None for a non-ALE env."""
    atari_env: Any = env.unwrapped
    if not type(atari_env).__module__.startswith("ale_py."):
        return None
    frame_count = atari_env.ale.getInt("max_num_frames_per_episode")
    return -(-frame_count // int(np.min(atari_env._frameskip))) or None


def _serialize_rng(seed: int) -> bytes:
    """Return a freshly seeded Mersenne Twister in the C++ text format, prefixed with its length."""
    words = np.random.RandomState(seed).get_state(legacy=False)["state"]["key"].tolist()
    text = " ".join(map(str, [*words, len(words)])).encode()
    return struct.pack("<i", len(text)) + text


def _read_length(state: bytes) -> int:
    return struct.unpack_from("<i", state, _LENGTH_OFFSET)[0]
