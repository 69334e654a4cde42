"""Export of episodes to a Minari dataset."""

import re
import shutil
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium
import minari
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from outrider.core.errors import OutriderError
from outrider.envs.factory import get_time_limit
from outrider.evaluation.episode_player import EpisodePlayer
from outrider.evaluation.scorer import MAX_UNDECLARED_EPISODE_LENGTH
from outrider.storage import files


def write_minari_dataset(player: EpisodePlayer, output_directory: Path, episode_count: int) -> None:
    """Write `episode_count` episodes to `output_directory`, whose name is the dataset id.

    Images are stored losslessly.
    """
    if not re.fullmatch(r"[-\w]+-v\d+", output_directory.name):
        raise OutriderError(
            f"A Minari dataset needs a name such as my-data-v0, got {output_directory.name!r}."
        )
    if output_directory.exists():
        raise OutriderError(
            f"{output_directory} already exists and was not modified. Choose another name."
        )
    env_factory = player.env_factory
    temporary_directory = output_directory.absolute().with_name(f".{output_directory.name}.partial")
    shutil.rmtree(temporary_directory, ignore_errors=True)
    with (
        closing(env_factory.make_env()) as env,
        files.translate_write_errors(output_directory),
        ExitStack() as stack,
    ):
        temporary_directory.mkdir(parents=True)
        stack.callback(shutil.rmtree, temporary_directory, ignore_errors=True)
        env_spec = None if "env" in player.config.own_code else _get_storable_spec(env)
        observation_space = _to_storable_space(env.observation_space)
        storage = MinariStorage.new(
            temporary_directory / "data",
            observation_space,
            env.action_space,
            env_spec,
            jpeg_encoding=False,
        )
        metadata = {"dataset_id": output_directory.name, "minari_version": minari.__version__}
        storage.update_metadata({**metadata, "algorithm_name": f"Outrider {player.method}"})
        for index, seed in enumerate(player.get_episode_seeds(episode_count)):
            reset_step, *steps = player.run_episode(env, seed)
            observations, actions, rewards, terminations, truncations = map(
                list, zip(*steps, strict=True)
            )
            # A search trajectory ends at its last reward, which need not be a terminal step.
            truncations[-1] |= not terminations[-1]
            stacked_observations = _stack_values(
                observation_space, [reset_step.observation, *observations]
            )
            stacked_actions = _stack_values(env.action_space, actions)
            buffer = EpisodeBuffer(
                index,
                seed,
                None,
                stacked_observations,
                stacked_actions,
                rewards,
                terminations,
                truncations,
                {},
            )
            storage.update_episodes([buffer])
        temporary_directory.replace(output_directory)


def _get_storable_spec(env: gymnasium.Env[Any, Any]) -> EnvSpec | None:
    """Return the registered spec of `env`, with its effective time limit and no Outrider wrappers.

    Returns None if the spec is not JSON-serializable, for example if its entry point is a class.
    """
    if (original_spec := env.unwrapped.spec) is None:
        return None
    time_limit = get_time_limit(env)
    time_limit = None if time_limit == MAX_UNDECLARED_EPISODE_LENGTH else time_limit
    spec = replace(
        gymnasium.spec(original_spec.id), kwargs=original_spec.kwargs, max_episode_steps=time_limit
    )
    try:
        spec.to_json()
    except TypeError, ValueError:
        return None
    return spec


def _to_storable_space(space: spaces.Space[Any]) -> spaces.Space[Any]:
    """Replace string spaces that Minari cannot store, such as MiniGrid's mission, with `Text`."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict({key: _to_storable_space(subspace) for key, subspace in space.items()})
    if space.dtype is not None and space.dtype.kind == "U" and not isinstance(space, spaces.Text):
        return spaces.Text(2**12, charset="".join(map(chr, range(32, 127))))
    return space


def _stack_values(space: spaces.Space[Any], values: list[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {
            key: _stack_values(subspace, [x[key] for x in values])
            for key, subspace in space.items()
        }
    if isinstance(space, spaces.Tuple):
        return tuple(
            _stack_values(subspace, [x[i] for x in values]) for i, subspace in enumerate(space)
        )
    return values if isinstance(space, spaces.Text) else np.array(values, space.dtype)
