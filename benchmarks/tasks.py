"""The tasks of `scoreboard.py` and `time_to_solve.py`, with targets, budgets and baselines."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import baseline_settings as settings
from baseline_settings import Baselines

OUTRIDER = "outrider"

# How `baseline_envs.py` converts observations for the baselines. Outrider gets the original ones.
type BaselineInput = Literal["original", "flat", "previous-action", "mission", "mask"]


@dataclass(frozen=True)
class Task:
    env: str
    baselines: Baselines
    target_return: float | None = None
    target_success: float | None = None
    budget_seconds: float = 300.0
    baseline_input: BaselineInput = "original"


class Family(NamedTuple):
    """Append new tasks to `tasks`, since their order determines which are held out."""

    title: str
    description: str  # Markdown: the tasks, and the rule that fixed their targets
    tasks: dict[str, Task]

    @property
    def held_out_names(self) -> list[str]:
        """Every third task. None of them may be run while developing Outrider."""
        return list(self.tasks)[2::3]


def _make_return_task(
    env: str,
    baselines: Baselines,
    target: float,
    seconds: float,
    baseline_input: BaselineInput = "original",
) -> Task:
    return Task(env, baselines, target, None, seconds, baseline_input)


def _make_success_task(
    env: str,
    baselines: Baselines,
    seconds: float = 300,
    baseline_input: BaselineInput = "original",
    target: float = 0.9,
) -> Task:
    return Task(env, baselines, None, target, seconds, baseline_input)


def _make_popgym_task(
    name: str, target: float, seconds: float, baselines: Baselines = settings.MEMORY
) -> Task:
    env = f"popgym:popgym-{name}-v0"
    return _make_return_task(env, baselines, target, seconds, "previous-action")


def _make_meta_world_task(name: str) -> Task:
    return _make_success_task(f"scoreboard_envs:MetaWorld-{name}-v0", settings.MANIPULATION)


def _make_minatar_task(game: str, target: float) -> Task:
    env = f"scoreboard_envs:MinAtar-{game}-v0"
    return _make_return_task(env, settings.DISCRETE, target, 300, "flat")


def _make_bsuite_task(
    name: str, target: float, seconds: float = 60, baselines: Baselines = settings.DISCRETE
) -> Task:
    env = f"scoreboard_envs:bsuite-{name}-v0"
    return _make_return_task(env, baselines, target, seconds, "flat")


_CONTROL = Family(
    "Dense control",
    "Gymnasium's MuJoCo tasks. The pendulums' targets are their registered reward thresholds. "
    "Those of Hopper and HalfCheetah are the project's requirements. The others are 0.5 times the "
    "return of SAC in RL Zoo's `benchmark.md`, to 2 significant digits.",
    {
        "double-pendulum": _make_return_task(
            "InvertedDoublePendulum-v5", settings.DOUBLE_PENDULUM, 9100, 60
        ),
        "hopper": _make_return_task("Hopper-v5", settings.HOPPER, 2500, 120),
        "swimmer": _make_return_task("Swimmer-v5", settings.SWIMMER, 170, 300),
        "half-cheetah": _make_return_task("HalfCheetah-v5", settings.HALF_CHEETAH, 4000, 300),
        "walker": _make_return_task("Walker2d-v5", settings.WALKER, 1900, 300),
        "inverted-pendulum": _make_return_task(
            "InvertedPendulum-v5", settings.INVERTED_PENDULUM, 950, 60
        ),
        "ant": _make_return_task("Ant-v5", settings.ANT, 2300, 300),
    },
)
_MEMORY = Family(
    "Memory",
    "POPGym, whose returns are at most 1, and MiniGrid-Memory, where guessing succeeds in 50% of "
    "episodes. The default target is 0.9, and PositionOnlyCartPole's is a project requirement. The "
    "two 600 s tasks have the best return among the POPGym paper's 13 models at 15M steps, and the "
    "bandit 0.9 times that. Those 3 figures are from a second-hand copy of the paper's table.",
    {
        "repeat-first-easy": _make_popgym_task("RepeatFirstEasy", 0.9, 30),
        "position-cart-pole": _make_popgym_task(
            "PositionOnlyCartPoleEasy", 0.95, 60, settings.POSITION_ONLY_CART_POLE
        ),
        "noisy-position-cart-pole": _make_popgym_task("NoisyPositionOnlyCartPoleEasy", 0.9, 120),
        "memory-s11": _make_success_task("MiniGrid-MemoryS11-v0", settings.GRID_MEMORY, 120),
        "repeat-previous-easy": _make_popgym_task("RepeatPreviousEasy", 0.9, 60),
        "bandit": _make_popgym_task("MultiarmedBanditEasy", 0.57, 300),
        "repeat-previous-medium": _make_popgym_task("RepeatPreviousMedium", 0.79, 600),
        "repeat-first-hard": _make_popgym_task("RepeatFirstHard", 0.97, 600),
        "memory-s13-random": _make_success_task(
            "MiniGrid-MemoryS13Random-v0", settings.GRID_MEMORY, 120
        ),
    },
)
_INSTRUCTIONS = Family(
    "Instructions",
    "MiniGrid and BabyAI tasks whose mission names the goal. The default target is 90% success. "
    "Where trying every object often succeeds, it is a return of 0.8, which requires a direct "
    "path. Those of GoToLocal and PutNextLocal are the project's own.",
    {
        "fetch-object": _make_success_task(
            "MiniGrid-Fetch-6x6-N2-v0", settings.GRID, 30, "mission"
        ),
        "go-to-local": _make_return_task(
            "BabyAI-GoToLocal-v0", settings.GRID, 0.85, 180, "mission"
        ),
        "go-to-door": _make_success_task("MiniGrid-GoToDoor-6x6-v0", settings.GRID, 120, "mission"),
        "pickup-location": _make_return_task(
            "BabyAI-PickupLoc-v0", settings.GRID, 0.8, 300, "mission"
        ),
        "put-next-local": _make_success_task(
            "BabyAI-PutNextLocal-v0", settings.GRID, 900, "mission", target=0.95
        ),
        "pickup-distractors": _make_return_task(
            "BabyAI-PickupDist-v0", settings.GRID, 0.8, 300, "mission"
        ),
    },
)
_GOALS = Family(
    "Goals",
    "Gymnasium-Robotics, with sparse rewards. The target is 90% success at the last step. "
    "FetchSlide's is the return of TQC in RL Zoo's `benchmark.md`, at 3M steps.",
    {
        "fetch-reach": _make_success_task("FetchReach-v4", settings.FETCH_REACH),
        "fetch-push": _make_success_task("FetchPush-v4", settings.FETCH_OBJECT, 600),
        "fetch-slide": _make_return_task("FetchSlide-v4", settings.FETCH_OBJECT, -29, 900),
        "fetch-pick-and-place": _make_success_task(
            "FetchPickAndPlace-v4", settings.FETCH_OBJECT, 900
        ),
        "point-maze": _make_success_task("PointMaze_Medium-v3", settings.POINT_MAZE),
        "point-maze-large": _make_success_task("PointMaze_Large-v3", settings.POINT_MAZE, 600),
    },
)
_MANIPULATION = Family(
    "Manipulation",
    "Meta-World's MT1, which ignores reset seeds. Success ends the episode and is the only reward. "
    "The target is 90% success.",
    {
        name: _make_meta_world_task(name)
        for name in (
            "button-press",
            "drawer-open",
            "window-open",
            "door-open",
            "push",
            "faucet-open",
        )
    },
)
_GRIDS = Family(
    "Hard grids",
    "MiniGrid tasks with a new layout in each episode, and Taxi, which has action masks. The "
    "target is 90% success.",
    {
        "red-blue-doors": _make_success_task("MiniGrid-RedBlueDoors-6x6-v0", settings.GRID, 120),
        "multi-room-n4": _make_success_task("MiniGrid-MultiRoom-N4-S5-v0", settings.GRID),
        "locked-room": _make_success_task("MiniGrid-LockedRoom-v0", settings.GRID, 600, "mission"),
        "obstructed-maze": _make_success_task("MiniGrid-ObstructedMaze-2Dlh-v0", settings.GRID),
        "taxi": _make_success_task("Taxi-v4", settings.MASKED, 60, "mask"),
        "obstructed-door": _make_success_task("MiniGrid-ObstructedMaze-1Dlhb-v0", settings.GRID),
    },
)
_ARCADE = Family(
    "Arcade",
    "MinAtar, with minimal action sets, sticky actions and a limit of 2,500 steps. The target is "
    "0.5 times the return that gymnax's README gives for PPO on its port, rounded down. It gives "
    "none for Seaquest.",
    {
        "breakout": _make_minatar_task("breakout", 14),
        "asterix": _make_minatar_task("asterix", 7),
        "space-invaders": _make_minatar_task("space_invaders", 65),
        "freeway": _make_minatar_task("freeway", 29),
    },
)
_BSUITE = Family(
    "bsuite",
    "One setting of each of 9 experiments, under a time budget, so these are not bsuite scores. "
    "The target is 0.9 times the optimal return. For the discounting chain it is 0.9 times the "
    "bonus above 1, and for the swing-up it is bsuite's threshold for a good episode.",
    {
        "bsuite-deep-sea": _make_bsuite_task("deep_sea", 0.891, baselines=settings.DEEP_SEA),
        "memory-length": _make_bsuite_task("memory_len", 0.9, baselines=settings.MEMORY),
        "memory-size": _make_bsuite_task("memory_size", 0.9, baselines=settings.MEMORY),
        "catch": _make_bsuite_task("catch", 0.9),
        "catch-noise": _make_bsuite_task("catch_noise", 0.9),
        "discounting-chain": _make_bsuite_task("discounting_chain", 1.09),
        "catch-scale": _make_bsuite_task("catch_scale", 0.0009),
        "cart-pole-swing-up": _make_bsuite_task("cartpole_swingup", 100, 300),
        "cart-pole-noise": _make_bsuite_task("cartpole_noise", 900, 120),
    },
)
FAMILIES = {
    "control": _CONTROL,
    "memory": _MEMORY,
    "instructions": _INSTRUCTIONS,
    "goals": _GOALS,
    "manipulation": _MANIPULATION,
    "grids": _GRIDS,
    "arcade": _ARCADE,
    "bsuite": _BSUITE,
}
SCOREBOARD_TASKS = {
    name: task for family in FAMILIES.values() for name, task in family.tasks.items()
}
HELD_OUT_NAMES = frozenset(name for family in FAMILIES.values() for name in family.held_out_names)

# Outrider's defaults were developed on these tasks.
RACE_TASKS = {
    "mountain-car": Task("MountainCar-v0", settings.MOUNTAIN_CAR, -110),
    "mountain-car-continuous": Task("MountainCarContinuous-v0", settings.MOUNTAIN_CAR, 90),
    "door-key": _make_success_task("MiniGrid-DoorKey-8x8-v0", settings.SPARSE_GRID),
    "key-corridor": _make_success_task("MiniGrid-KeyCorridorS3R3-v0", settings.SPARSE_GRID),
    "door-key-16": _make_success_task("MiniGrid-DoorKey-16x16-v0", settings.SPARSE_GRID),
    "unlock": _make_success_task("MiniGrid-Unlock-v0", settings.SPARSE_GRID),
    "unlock-pickup": _make_success_task("MiniGrid-UnlockPickup-v0", settings.SPARSE_GRID),
    "lava": _make_success_task("MiniGrid-LavaCrossingS9N2-v0", settings.SPARSE_GRID),
    "multi-room": _make_success_task("MiniGrid-MultiRoom-N6-v0", settings.SPARSE_GRID),
    "deep-sea": Task("outrider/DeepSea30-v0", settings.DEEP_SEA, 0.9899),
    "fetch-reach": SCOREBOARD_TASKS["fetch-reach"],
    "point-maze": SCOREBOARD_TASKS["point-maze"],
    "cart-pole": Task("CartPole-v1", settings.CART_POLE, 475),
    "pendulum": Task("Pendulum-v1", settings.PENDULUM, -200),
    "cart-pole-compiled": Task("gymnax/CartPole-v1", settings.COMPILED_CART_POLE, 475),
    "acrobot-compiled": Task("gymnax/Acrobot-v1", settings.COMPILED_ACROBOT, -100),
}
# Runs only when named. Every implementation solves it in seconds, which verifies the setup.
SMOKE_TEST_TASKS = {
    "empty-room": _make_success_task("MiniGrid-Empty-5x5-v0", settings.SPARSE_GRID, 60)
}
ALL_TASKS = SCOREBOARD_TASKS | RACE_TASKS | SMOKE_TEST_TASKS
