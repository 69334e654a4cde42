"""Count the steps that `outrider.search` needs for a target on Atari and Mario, by default.

Each trajectory is then replayed in an environment from `gymnasium.make`.
"""

import argparse
import json
import sys
from contextlib import closing
from typing import Any

import gymnasium
from workloads import MONTEZUMA

import outrider
from outrider.tasks import atari_cells, mario

RAM_ENV_KWARGS = {"obs_type": "ram"}
EXPERIMENTS: dict[str, dict[str, Any]] = {
    "montezuma-pixels": {"env": MONTEZUMA, "target_return": 5000, "steps": 2_000_000},
    "montezuma-ram": {
        "env": MONTEZUMA,
        "env_kwargs": RAM_ENV_KWARGS,
        "cell": atari_cells.montezuma,
        "target_return": 20_000,
        "steps": 2_000_000,
    },
    "pitfall-ram": {
        "env": "ALE/Pitfall-v5",
        "env_kwargs": RAM_ENV_KWARGS,
        "cell": atari_cells.pitfall,
        "target_return": 1,
        "steps": 4_000_000,
    },
    **{
        f"mario-1-{level}-{name}": {
            "env": f"outrider/Mario1-{level}-v0",
            "cell": cell,
            "target_success": 1,
            "steps": 200_000,
        }
        for level in (1, 2, 3)
        for name, cell in (("position", mario.position), ("pixels", None))
    },
}


def run_experiment(name: str, seed: int, **overrides: Any) -> dict[str, Any]:
    result = outrider.search(**EXPERIMENTS[name] | overrides, seed=seed, progress=False)
    with closing(gymnasium.make(result.env, **result.env_kwargs)) as env:
        env.reset(seed=result.seed)
        replayed_return = sum(float(env.step(action)[1]) for action in result.actions)
    return {
        "arm": name,
        "seed": seed,
        "reached": result.reached,
        "score": result.score,
        "replayed": replayed_return,
        "steps": result.steps,
        "length": len(result.actions),
        "cells": result.cells,
        "seconds": round(result.seconds),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiments", nargs="+", choices=EXPERIMENTS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, help="override the step budget")
    parser.add_argument("--target-return", type=float, help="override the target return")
    arguments = vars(parser.parse_args())
    experiments, seeds = arguments.pop("experiments"), arguments.pop("seeds")
    overrides = {name: value for name, value in arguments.items() if value is not None}
    has_failed = False
    for experiment in experiments:
        for seed in seeds:
            row = run_experiment(experiment, seed, **overrides)
            print(json.dumps(row), flush=True)
            has_failed |= not row["reached"] or row["replayed"] != row["score"]
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
