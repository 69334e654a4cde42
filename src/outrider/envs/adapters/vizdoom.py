"""Workarounds for ViZDoom's working directory, signal handling and time limits."""

import contextlib
import signal
import tempfile
from pathlib import Path
from typing import Any

import gymnasium


class VizDoomWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Keeps the engine's files out of the working directory, and reports timeouts as truncation.

    ViZDoom sets both `terminated` and `truncated` on a timeout, and returns a black frame from
    which no value can be bootstrapped. This wrapper sets only `truncated` and repeats the previous
    frame. Returns are unchanged.
    """

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self._engine_directory: tempfile.TemporaryDirectory[str] | None = None
        game = env.unwrapped.game  # type: ignore[attr-defined]
        for name in ("doom_scenario_path", "doom_game_path"):  # the engine has another cwd
            if (path := Path(getattr(game, f"get_{name}")())).is_file():
                getattr(game, f"set_{name}")(str(path.absolute()))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        with contextlib.ExitStack() as exit_stack:
            if self._engine_directory is None:  # the engine starts now, and writes to its cwd
                self._engine_directory = tempfile.TemporaryDirectory(prefix="outrider-doom-")
                exit_stack.enter_context(contextlib.chdir(self._engine_directory.name))
                # The engine inherits the signal mask, so it survives Ctrl-C until the run is saved.
                if hasattr(signal, "pthread_sigmask"):
                    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
                    exit_stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, previous_mask)
            self._last_observation, info = self.env.reset(seed=seed, options=options)
        return self._last_observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not (terminated and truncated):
            self._last_observation = observation
        return self._last_observation, reward, terminated and not truncated, truncated, info

    def close(self) -> None:
        super().close()
        if self._engine_directory:
            self._engine_directory.cleanup()
            self._engine_directory = None
