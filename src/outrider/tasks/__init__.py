"""Built-in tasks, registered with Gymnasium. Those that need no simulator are written in JAX."""

import importlib
from typing import Any

import gymnasium

_TASKS: dict[str, tuple[str, dict[str, Any]]] = {
    "DeepSea": ("deep_sea.DeepSea", {}),
    **{f"DeepSea{n}": ("deep_sea.DeepSea", {"size": n}) for n in (10, 20, 30, 40, 50, 100)},
    "EmptyRoom": ("rooms.EmptyRoom", {}),
    "FourRooms": ("rooms.FourRooms", {}),
    "EmptyRoomTurning": ("rooms.EmptyRoom", {"moves": "turning"}),
    "FourRoomsTurning": ("rooms.FourRooms", {"moves": "turning"}),
    "BitFlipping": ("bit_flipping.BitFlipping", {}),
    "SlipperyMaze": ("serpentine_maze.SlipperyMaze", {}),
    "ContinuousMaze": ("serpentine_maze.ContinuousMaze", {}),
    "NoisyMaze": ("serpentine_maze.NoisyMaze", {}),
    "DiscoMaze": ("disco_maze.DiscoMaze", {}),
    "RandomCoin": ("random_coin.RandomCoin", {}),
    "BanditTile": ("bandit_tile.BanditTile", {}),
    "Chain": ("chain.Chain", {}),
    "KeyRooms": ("key_rooms.KeyRooms", {}),
    "OpenRooms": ("key_rooms.OpenRooms", {}),
    **{
        name: (f"diagnostics.{name}", {})
        for name in ("VarianceWorld", "Antishaping", "Hypercube", "ContinuousRiverSwim")
    },
    "RiverSwim": ("river_swim.RiverSwim", {}),
    "SquareMaze": ("square_maze.SquareMaze", {}),
    "Platformer": ("platformer.Platformer", {}),
    "TwoLinkArm": ("two_link_arm.TwoLinkArm", {}),
    "Line": ("short_walk.ShortWalk", {}),
    "Breakout": ("breakout.Breakout", {}),
    "Blocks": ("blocks.Blocks", {}),
    "FetchSpheres": ("fetch_spheres.FetchSpheres", {}),
    **{f"Mario1-{n}": ("mario.Mario", {"level": f"1-{n}", "sticky": 0.25}) for n in (1, 2, 3)},
}
# JAX tasks declare their own `max_episode_steps`.
_TIME_LIMITS = {"fetch_spheres.FetchSpheres": 50, "mario.Mario": 800}


def register_tasks() -> None:
    for name, (task, kwargs) in _TASKS.items():
        gymnasium.register(
            f"outrider/{name}-v0",
            f"{__name__}:make",
            max_episode_steps=_TIME_LIMITS.get(task),
            kwargs={"task": task, **kwargs},
        )


def make(
    task: str, render_mode: None = None, max_episode_steps: int | None = None, **kwargs: Any
) -> gymnasium.Env[Any, Any]:
    """The Gymnasium entry point. It imports JAX lazily, so that `import outrider` is fast."""
    if task not in {registered_task for registered_task, _ in _TASKS.values()}:
        raise TypeError(f"unknown task {task!r}")
    module_name, class_name = task.split(".")
    task_class = getattr(importlib.import_module(f"{__name__}.{module_name}"), class_name)
    # A `TimeLimit` wrapper cannot raise a limit that is a field of the task, so set the field.
    if max_episode_steps and "max_episode_steps" in getattr(task_class, "__dataclass_fields__", ()):
        kwargs["max_episode_steps"] = max_episode_steps
    env = task_class(**kwargs)
    if isinstance(env, gymnasium.Env):
        return env
    from outrider.envs.vector.jax_env import JaxToGymnasium

    return JaxToGymnasium(env)
