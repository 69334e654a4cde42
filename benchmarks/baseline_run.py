"""One baseline run, stopped and scored by Outrider's evaluator. `baselines.py` starts it."""

import argparse
import copy
import importlib
import json
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np
import torch
from baseline_envs import TrainingVecEnv, encode_one_hot, make_env_factory
from baseline_settings import BaselineConfig, LinearDecay
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from tasks import ALL_TASKS, Task

from outrider.core.deadline import Deadline, get_deadline, use_deadline
from outrider.core.types import ACTION_MASK_KEY, Action, TimeStep
from outrider.envs.analysis.metadata import inspect_env
from outrider.envs.vector.backends import VectorEnvFactory
from outrider.evaluation.evaluator import Evaluator
from outrider.evaluation.scorer import EvaluatorState
from outrider.evaluation.target import Target
from outrider.runner.budget import EVALUATION_FRACTION

# Minimum steps between checks of the episode statistics, since SAC's rollout is a single step.
_MIN_CHECK_INTERVAL_STEPS = 100
# The latest time of the first evaluation.
_FIRST_EVALUATION_SECONDS = 30
# The maximum time between evaluations, as a multiple of the last evaluation's duration.
_EVALUATION_INTERVAL_FACTOR = 8
# An estimate for these tasks. It only sets the number of evaluation threads.
_SECONDS_PER_STEP = 1e-4
_TOTAL_STEPS = 10**12  # a run ends at its target or its deadline
_CONTRIB_ALGORITHMS = ("TQC", "RecurrentPPO", "MaskablePPO")


class PolicySnapshot:
    """A copy of a policy and its observation statistics, as a `BatchPolicy` for the evaluator."""

    def __init__(self, model: BaseAlgorithm, initial_policy: Any, is_grid: bool) -> None:
        if initial_policy is None:  # SBX's weights are immutable
            self._policy = copy.copy(model.policy)
        else:
            # Copying `model.policy` instead would also copy its optimizer state.
            self._policy = copy.deepcopy(initial_policy)
            self._policy.load_state_dict(model.policy.state_dict())
        self._action_space = model.action_space
        self._normalizer = copy.deepcopy(model.get_vec_normalize_env())
        self._is_grid = is_grid
        self._is_maskable = type(model).__name__ == "MaskablePPO"
        self._lstm_state: Any = None

    def act(
        self,
        timestep: TimeStep,
        seeds: np.ndarray,
        elapsed_steps: np.ndarray,
        is_greedy: np.ndarray,
    ) -> Action:
        observation: Any = {
            name: array for name, array in timestep.observation.items() if not name.startswith("@")
        }
        if self._is_grid:
            observation = encode_one_hot(observation["image"])
        elif len(observation) == 1:
            (observation,) = observation.values()
        if self._normalizer:
            observation = self._normalizer.normalize_obs(observation)
        arguments = {"state": self._lstm_state, "episode_start": timestep.first}
        if self._is_maskable:
            arguments["action_masks"] = timestep.observation[ACTION_MASK_KEY].astype(bool)
        predictions = [
            self._policy.predict(observation, deterministic=mode, **arguments)
            for mode in np.unique(is_greedy)
        ]
        self._lstm_state = predictions[0][1]  # it does not depend on the mode
        sampled_actions, greedy_actions = (
            array.reshape(len(is_greedy), -1) for array, _ in (predictions[0], predictions[-1])
        )
        actions = np.where(is_greedy[:, None], greedy_actions, sampled_actions)
        empty = actions[:, :0]
        if actions.dtype.kind != "f":
            return Action(actions, empty)
        return Action(empty, actions / self._action_space.high)  # `Action` is in [-1, 1]


class EvaluationCallback(BaseCallback):
    """Evaluates the policy after updates, as `TrainingLoop` does, and stops the run."""

    def __init__(
        self,
        model: BaseAlgorithm,
        envs: TrainingVecEnv,
        evaluator: Evaluator[PolicySnapshot],
        deadline: float,
        max_evaluation_seconds: float,
    ) -> None:
        super().__init__()
        self.model, self._envs, self._evaluator, self._deadline = model, envs, evaluator, deadline
        self._initial_policy = (
            None if "sbx" in type(model).__module__ else copy.deepcopy(model.policy)
        )
        self._last_check_step, self._max_evaluation_seconds = 0, max_evaluation_seconds
        self._next_evaluation_time = time.perf_counter() + _FIRST_EVALUATION_SECONDS

    def make_snapshot(self) -> PolicySnapshot:
        return PolicySnapshot(self.model, self._initial_policy, self._envs.is_grid)

    def _on_rollout_start(self) -> None:
        if self.model.num_timesteps - self._last_check_step < _MIN_CHECK_INTERVAL_STEPS:
            return
        self._last_check_step = self.model.num_timesteps
        statistics, evaluator = self._envs.get_statistics(), self._evaluator
        evaluator.state.update_success_rule(statistics.success_rule)
        evaluator.schedule.observe_training(statistics.summarize_recent_episodes())
        # The evaluator schedules by step count, which would delay the evaluation of a slow
        # baseline.
        start_time = time.perf_counter()
        if (
            evaluator.should_evaluate(statistics.step_count)
            or start_time >= self._next_evaluation_time
        ):
            with get_deadline().limit(start_time + self._max_evaluation_seconds):
                evaluator.evaluate_candidate(self.make_snapshot(), statistics.step_count)
            evaluation_seconds = time.perf_counter() - start_time
            interval_seconds = _EVALUATION_INTERVAL_FACTOR * evaluation_seconds
            self._next_evaluation_time = start_time + interval_seconds

    def _on_step(self) -> bool:
        return (
            not self._evaluator.state.is_target_confirmed and time.perf_counter() < self._deadline
        )


class BonusCallback(BaseCallback):
    """Adds one of RLeXplore's bonuses to each of PPO's rollouts."""

    def __init__(
        self, envs: VecEnv, name: str, weight: float, should_add_to_advantages: bool = False
    ) -> None:
        from rllte.xplore import reward

        super().__init__()
        bonus_class = getattr(reward, name.upper(), None) or getattr(reward, name.title())
        self._bonus = bonus_class(envs, beta=weight)  # may step the environments 2,560 times
        self._bonus.mrs = 5.0  # RLeXplore's NGU default, which its constructor does not store
        self._should_add_to_advantages = should_add_to_advantages
        self._needs_each_step = name in ("ride", "ngu", "re3")

    def _on_step(self) -> bool:
        if self._needs_each_step:
            step_locals, observation = self.locals, self.model._last_obs
            episode_ends = step_locals["dones"], step_locals["dones"]
            transition = (
                observation,
                step_locals["actions"],
                step_locals["rewards"],
                *episode_ends,
                step_locals["new_obs"],
            )
            self._bonus.watch(*map(torch.as_tensor, transition))
        return True

    def _on_rollout_end(self) -> None:
        buffer, dones = self.locals["rollout_buffer"], self.locals["dones"]
        episode_ends = np.concatenate([buffer.episode_starts[1:], [dones]])
        next_observations = np.concatenate([buffer.observations[1:], [self.locals["new_obs"]]])
        samples = {
            "observations": buffer.observations,
            "actions": buffer.actions,
            "rewards": buffer.rewards,
            "terminateds": episode_ends,
            "truncateds": episode_ends,
            "next_observations": next_observations,
        }
        bonus = self._bonus.compute(
            {name: torch.as_tensor(array).float() for name, array in samples.items()}
        )
        if self._should_add_to_advantages:
            buffer.advantages += bonus.numpy()
            buffer.returns += bonus.numpy()
        else:
            buffer.rewards += bonus.numpy()
            buffer.compute_returns_and_advantage(self.locals["values"], dones)


def get_algorithm_class(library: str, name: str) -> type[BaseAlgorithm]:
    if library != "sbx":
        library = "sb3_contrib" if name in _CONTRIB_ALGORITHMS else "stable_baselines3"
    return getattr(importlib.import_module(library), name)


def build_model(
    config: BaselineConfig, training_envs: TrainingVecEnv, seed: int
) -> tuple[BaseAlgorithm, list[BaseCallback]]:
    gamma = config.settings.get("gamma", 0.99)
    envs = VecNormalize(training_envs, gamma=gamma) if config.should_normalize else training_envs
    settings = {
        name: _make_schedule(value) if isinstance(value, LinearDecay) else value
        for name, value in config.settings.items()
    }
    policy_settings = dict(config.policy_settings)
    if policy_settings.get("activation_fn") == "relu":
        policy_settings["activation_fn"] = (
            importlib.import_module("flax.linen").relu if config.library == "sbx" else torch.nn.ReLU
        )
    policy = "MlpLstmPolicy" if config.algorithm == "RecurrentPPO" else "MlpPolicy"
    if config.should_use_her:
        policy, settings["replay_buffer_class"] = "MultiInputPolicy", HerReplayBuffer
    model = get_algorithm_class(config.library, config.algorithm)(
        policy, envs, policy_kwargs=policy_settings, seed=seed, device="cpu", **settings
    )
    if not config.rnd_weight:
        return model, []
    bonus_arguments = "rnd", config.rnd_weight, config.should_add_bonus_to_advantages
    return model, [BonusCallback(envs, *bonus_arguments)]


def _make_schedule(decay: LinearDecay) -> Callable[[float], float]:
    def compute_value(remaining_fraction: float) -> float:
        step_count = (1 - remaining_fraction) * _TOTAL_STEPS
        return decay.initial * max(1 - step_count / decay.step_count, 0.1)

    return compute_value


def solve_task(name: str, task: Task, seed: int, seconds: float) -> dict[str, Any]:
    deadline = time.perf_counter() + seconds
    config, env_factory = task.baselines[name], make_env_factory(task.env, task.baseline_input)
    envs = TrainingVecEnv(env_factory, config.num_envs)
    model, callbacks = build_model(config, envs, seed)
    target = Target(task.target_return, task.target_success)
    backend = VectorEnvFactory(env_factory, inspect_env(env_factory, {}), "auto", _SECONDS_PER_STEP)
    with closing(Evaluator[PolicySnapshot](backend, target, seed, EvaluatorState())) as evaluator:
        # Outrider's budget can shorten its tests, so a baseline's must not have to be longer.
        evaluation_seconds = EVALUATION_FRACTION * task.budget_seconds
        evaluation_callback = EvaluationCallback(
            model, envs, evaluator, deadline, evaluation_seconds
        )
        model.learn(_TOTAL_STEPS, [*callbacks, evaluation_callback])
        with get_deadline().limit(time.perf_counter() + evaluation_seconds):
            _, is_greedy, evaluation, is_valid = evaluator.select_final_policy(
                evaluation_callback.make_snapshot()
            )
    return {
        "solved": is_valid and evaluator.is_target_met(evaluation),
        "evaluation": evaluation.to_json(),
        "steps": envs.get_statistics().step_count,
        "evaluation_steps": evaluator.state.step_count,
        "greedy": is_greedy,
        "threads": torch.get_num_threads(),
    }


def calibrate_thread_count(name: str, task: Task, core_count: int) -> dict[str, Any]:
    """Return whichever of 1 and `core_count` threads trains faster in a short test."""
    config, env_factory = task.baselines[name], make_env_factory(task.env, task.baseline_input)
    model, callbacks = build_model(config, TrainingVecEnv(env_factory, config.num_envs), seed=0)
    steps = 4096 if config.algorithm.endswith("PPO") else 50 * config.num_envs
    model.learn(getattr(model, "learning_starts", 0) + steps, callbacks)
    timings = []
    for thread_count in (1, core_count) * 3:
        torch.set_num_threads(thread_count)
        start_time = time.perf_counter()
        model.learn(steps, callbacks, reset_num_timesteps=False)
        timings.append((time.perf_counter() - start_time, thread_count))
    return {"threads": min(timings)[1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline")
    parser.add_argument("task", choices=ALL_TASKS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=60.0)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--calibrate", action="store_true", help="compare --threads with 1 thread")
    flags = parser.parse_args()
    task = ALL_TASKS[flags.task]
    torch.set_num_threads(flags.threads)
    if flags.calibrate:
        print(json.dumps(calibrate_thread_count(flags.baseline, task, flags.threads)))
    else:
        with use_deadline(Deadline()):  # environments keep the deadline of their construction
            print(json.dumps(solve_task(flags.baseline, task, flags.seed, flags.seconds)))


if __name__ == "__main__":
    main()
