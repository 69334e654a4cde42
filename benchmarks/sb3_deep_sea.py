"""Count the steps that Stable-Baselines3's default PPO needs for deep sea with `VecBonus`."""

import argparse
import time

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from outrider.wrappers.sb3 import VecBonus


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bonus", default="episodic*counts", help="or none")
    parser.add_argument("--weight", type=float)
    parser.add_argument("--size", type=int, default=20)
    parser.add_argument("--copies", type=int, default=4)
    parser.add_argument("--steps", type=int, default=300_000)
    parser.add_argument("--seed", type=int, default=0)
    flags, start_time = parser.parse_args(), time.perf_counter()
    env_id = f"outrider/DeepSea{flags.size}-v0"
    env, evaluation_env, mean_return = make_vec_env(env_id, flags.copies), make_vec_env(env_id), 0.0
    if flags.bonus != "none":
        env = VecBonus(env, flags.bonus, flags.weight, flags.seed)
    model = PPO("MlpPolicy", env, seed=flags.seed)
    while model.num_timesteps < flags.steps and mean_return < 0.98:
        model.learn(8192, reset_num_timesteps=False)
        mean_return = evaluate_policy(model, evaluation_env, 1)[0]
        seconds = time.perf_counter() - start_time
        print(
            f"{model.num_timesteps:,} steps, {seconds:.0f} s: return {mean_return:.4f}", flush=True
        )
    return int(mean_return < 0.98)


if __name__ == "__main__":
    raise SystemExit(main())
