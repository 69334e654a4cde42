"""Rendering of one episode as an animated WebP image."""

import io
import os
import time
from contextlib import closing
from typing import Any

import numpy as np
from PIL import Image

from outrider.evaluation.episode_player import EpisodePlayer
from outrider.storage.policy_models import UserModel
from outrider.storage.run_directory import RunDirectory

_TARGET_FRAME_COUNT = 60  # frames are subsampled when there are more than twice this number
_MAX_FRAME_SIDE = 360
_MAX_ANIMATION_BYTES = 600_000


def render_animation(
    run_directory: RunDirectory, env: Any, user_model: UserModel | None, deadline: float
) -> tuple[bytes, str]:
    """Return (WebP bytes, caption), or (b"", reason) if the environment cannot render.

    The episode is truncated at `deadline`, a `time.time()` value.
    """
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    player = EpisodePlayer(run_directory, env, user_model)
    with closing(player.env_factory.make_env()) as render_env:
        if "rgb_array" not in render_env.metadata.get("render_modes", ()):
            return b"", "No animation: the environment does not render."
        render_env.unwrapped.render_mode = "rgb_array"
        frames, stride, episode_return, step, label = [], 1, 0.0, 0, "One episode"
        episode = player.run_episode(render_env, player.get_episode_seeds(1)[0])
        for step, episode_step in enumerate(episode):
            episode_return += episode_step.reward
            if step % stride == 0 or episode_step.terminated:
                frames.append(Image.fromarray(np.array(render_env.render(), np.uint8)))
                frames[-1].thumbnail((_MAX_FRAME_SIDE, _MAX_FRAME_SIDE))
            if len(frames) > 2 * _TARGET_FRAME_COUNT:
                frames, stride = frames[::2], 2 * stride
            if time.time() > deadline and step:
                label = "The start of an episode"
                break
    while len(content := _encode_webp(frames)) > _MAX_ANIMATION_BYTES and len(frames) > 1:
        frames = frames[::2]
    return content, f"{label}: {step:,} steps, return {episode_return:.4g}."


def _encode_webp(frames: list[Image.Image]) -> bytes:
    durations_ms = [int(np.clip(6000 / len(frames), 50, 250))] * (len(frames) - 1) + [1000]
    buffer, options = io.BytesIO(), {"duration": durations_ms, "quality": 60, "method": 0}
    frames[0].save(buffer, "webp", save_all=True, append_images=frames[1:], **options)
    return buffer.getvalue()
