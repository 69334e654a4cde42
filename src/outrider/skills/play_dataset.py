"""Loading of play data from arrays or from a Minari dataset."""

import importlib.util
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from outrider.core.errors import OutriderError, make_missing_extra_error
from outrider.core.spaces import EnvironmentSpec, make_action_fields, make_observation_fields
from outrider.core.types import Action, ArrayLike, Observation
from outrider.core.validation import parse_finite_array
from outrider.networks.grid_inputs import infer_field_kind

_ACCEPTED_FORMATS = "a pair (observations, actions), a list of such pairs, or a Minari dataset"


class PlayDataset(NamedTuple):
    """Concatenated episodes. The last row of each holds its final observation and no action."""

    observation: Observation
    action: Action
    start_indices: ArrayLike  # indices of the rows that have an action
    episode_end_indices: ArrayLike  # [rows]: index of the last row of each row's episode


def load_play_dataset(data: Any) -> tuple[EnvironmentSpec, PlayDataset]:
    if isinstance(data, str | PathLike):
        data = _open_minari_dataset(Path(data).expanduser())
    if hasattr(data, "iterate_episodes"):
        episodes = [(episode.observations, episode.actions) for episode in data.iterate_episodes()]
        observation_space, action_space = data.observation_space, data.action_space
    else:
        episodes = _parse_episodes(data)
        observation_space, action_space = _infer_spaces(
            *map(np.concatenate, zip(*episodes, strict=True))
        )
    spec = EnvironmentSpec(
        make_observation_fields(observation_space)[0], make_action_fields(action_space)
    )
    episode_observations, episode_actions, lengths = [], [], []
    for episode_index, (observations, env_actions) in enumerate(episodes):
        observation_arrays = {
            f.name: np.asarray(f.get_value(observations), f.storage_dtype)
            for f in spec.observations
        }
        action = spec.from_env_action(env_actions)
        observation_count = len(next(iter(observation_arrays.values())))
        if observation_count - len(action.discrete) not in (0, 1):
            raise OutriderError(
                f"Episode {episode_index} has {observation_count} observations and "
                f"{len(action.discrete)} actions. The observation count must equal the action "
                "count or exceed it by 1."
            )
        episode_observations.append(observation_arrays)
        lengths.append(observation_count)
        episode_actions.append(
            [np.pad(part, [(0, observation_count - len(part)), (0, 0)]) for part in action]
        )
    episode_end_indices = np.repeat(np.cumsum(lengths, dtype=np.int32) - 1, lengths)
    has_action = np.arange(len(episode_end_indices)) < episode_end_indices
    start_indices = np.flatnonzero(has_action).astype(np.int32)
    if not start_indices.size:
        raise OutriderError("data contains no transition between two observations.")
    observation = {
        name: np.concatenate([x[name] for x in episode_observations])
        for name in episode_observations[0]
    }
    fields = tuple(infer_field_kind(field, observation[field.name]) for field in spec.observations)
    action = Action(*map(np.concatenate, zip(*episode_actions, strict=True)))
    dataset = PlayDataset(observation, action, start_indices, episode_end_indices)
    return EnvironmentSpec(fields, spec.actions), dataset


def _parse_episodes(data: Any) -> list[tuple[np.ndarray, np.ndarray]]:
    pairs = [data] if isinstance(data, tuple) else data
    if not (isinstance(pairs, list) and pairs and all(_is_pair(pair) for pair in pairs)):
        raise OutriderError(f"data must be {_ACCEPTED_FORMATS}, got {data!r:.60}.")
    for observations, actions in pairs:
        parse_finite_array("The observations", observations)
        parse_finite_array("The actions", actions)
    episodes = [(np.asarray(observations), np.asarray(actions)) for observations, actions in pairs]
    if len(shapes := {(x.shape[1:], y.shape[1:]) for x, y in episodes}) > 1:
        raise OutriderError(f"The episodes' observations and actions differ in shape: {shapes}.")
    return episodes


def _is_pair(pair: Any) -> bool:
    return isinstance(pair, tuple | list) and len(pair) == 2 and all(map(np.iterable, pair))


def _infer_spaces(observations: np.ndarray, actions: np.ndarray) -> tuple[spaces.Box, spaces.Box]:
    """Infer (observation space, action space) from the data.

    The action bounds are the observed minimum and maximum. Integer actions are discrete.
    """
    if not actions.size:
        raise OutriderError("data contains no actions.")
    shape = observations.shape[1:]
    action_dtype: Any = np.float32 if actions.dtype.kind == "f" else np.int64
    low, high = (np.asarray(bound, action_dtype) for bound in (actions.min(0), actions.max(0)))
    action_space: Any = spaces.Box(low, high, dtype=action_dtype)
    if observations.dtype == np.uint8:
        return spaces.Box(0, 255, shape, np.uint8), action_space
    return spaces.Box(-np.inf, np.inf, shape), action_space


def _open_minari_dataset(path: Path) -> Any:
    if not importlib.util.find_spec("minari"):
        raise make_missing_extra_error("minari", "Reading a dataset")
    import minari

    if (path / "data").is_dir():
        return minari.MinariDataset(path / "data")
    try:
        return minari.load_dataset(path.as_posix())
    except FileNotFoundError, ValueError:
        raise OutriderError(
            f"{path} is neither a Minari dataset directory nor a local dataset id."
        ) from None
