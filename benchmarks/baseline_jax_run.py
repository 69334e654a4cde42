"""One run of rejax's PPO on a gymnax task. `baselines.py` starts it.

Outrider's evaluator is scheduled from training episodes, which rejax keeps inside compiled code. So
rejax's own evaluation is used, with the evaluator's criterion: the greedy or the sampled policy
must exceed the target by 1 standard error on 100 new episodes.
"""

import argparse
import json
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from rejax import PPO
from rejax.evaluate import evaluate
from tasks import ALL_TASKS, Task

from outrider.evaluation.episodes import EpisodeResults, SuccessRule
from outrider.evaluation.scorer import TEST_EPISODE_COUNT
from outrider.evaluation.target import Target

_EVALUATION_INTERVAL_STEPS = 10_000


def solve_task(task: Task, seed: int, seconds: float) -> dict[str, Any]:
    deadline, config = time.perf_counter() + seconds, task.baselines["rejax-ppo"]
    env = task.env.removeprefix("gymnax/")
    ppo = PPO.create(env=env, num_envs=config.num_envs, **config.settings)

    @jax.jit
    def train_interval(state: Any) -> Any:
        iteration_count = _EVALUATION_INTERVAL_STEPS // (ppo.num_envs * ppo.num_steps)
        return jax.lax.fori_loop(
            0, iteration_count, lambda _, carry: ppo.train_iteration(carry), state
        )

    @jax.jit
    def evaluate_policy(state: Any, is_greedy: jax.Array, key: jax.Array) -> Any:
        def act(observation: jax.Array, key: jax.Array) -> jax.Array:
            if ppo.normalize_observations:
                observation = ppo.normalize_obs(state.obs_rms_state, observation)
            distribution = ppo.actor.apply(
                state.actor_ts.params, observation[None], method="_action_dist"
            )
            return jnp.where(is_greedy, distribution.mode(), distribution.sample(seed=key))[0]

        return evaluate(act, key, ppo.env, ppo.env_params, TEST_EPISODE_COUNT)

    # Converting to NumPy drops weak types, which would cause a second compilation.
    state = jax.tree.map(np.array, jax.jit(ppo.init_state)(jax.random.PRNGKey(seed)))
    target, is_solved = Target(task.target_return, task.target_success), False
    rng = np.random.default_rng(seed)
    while not is_solved and time.perf_counter() < deadline:
        state = jax.tree.map(np.array, train_interval(state))
        for is_greedy in (True, False):
            key = rng.integers(2**32, size=2, dtype=np.uint32)
            lengths, returns = map(np.asarray, evaluate_policy(state, is_greedy, key))
            episodes = EpisodeResults(returns, lengths, np.zeros_like(lengths), returns)
            is_solved |= target.is_met(episodes.summarize(SuccessRule()), standard_errors=1.0)
    return {"solved": is_solved, "steps": int(state.global_step)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=ALL_TASKS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=60.0)
    flags = parser.parse_args()
    print(json.dumps(solve_task(ALL_TASKS[flags.task], flags.seed, flags.seconds)))


if __name__ == "__main__":
    main()
