"""Rollouts as an agent receives them from `ScanCollector` and `HostCollector`."""

from contextlib import closing

import jax
import numpy as np
import pytest
import support
import toy_envs
from gymnasium.wrappers import Autoreset
from numpy.testing import assert_allclose, assert_array_equal

from outrider.config.run_config import RunConfig
from outrider.config.runtime_arguments import RuntimeArguments
from outrider.runner.context import create_context
from outrider.training.collectors import HostCollector, ScanCollector
from outrider.training.train_step import RngCounter, TrainStep


@pytest.mark.parametrize(
    ("env", "collector_class", "expected_lengths"),
    [
        (toy_envs.StepCounterEnv, HostCollector, {3, 5}),
        (lambda: Autoreset(toy_envs.StepCounterEnv()), HostCollector, {3, 5}),
        (lambda: toy_envs.SameStepAutoreset(toy_envs.StepCounterEnv()), HostCollector, {3, 5}),
        ("outrider/DeepSea10-v0", ScanCollector, {10}),
    ],
    ids=["disabled", "next-step", "same-step", "compiled"],
)
def test_collect_rollout_has_no_transition_across_episodes(env, collector_class, expected_lengths):
    context = create_context(RunConfig("toy", "ppo"), RuntimeArguments(env), support.SMALL_SETTINGS)
    agent_state, carry = context.agent.init(context.make_init_context())
    seeds = np.arange(8, dtype=np.uint32)
    with closing(
        collector_class(TrainStep(context.agent), context.backend, agent_state, carry, seeds)
    ) as collector:
        collector.start()
        rollouts = [
            collector.collect_rollout(agent_state, RngCounter(np.uint32(0), np.uint32(step)))
            for step in (0, 16)
        ]
    percept, _, _, step_result = jax.tree.map(lambda *x: np.concatenate(x), *rollouts)

    def get_elapsed_steps(observation):
        features = observation["observation"]
        # DeepSea's observation is one-hot in the current row, and all zeros after the last row.
        return (
            features[..., 0]
            if callable(env)
            else 10 - (features.sum(-1) * np.arange(10, 0, -1)).sum(-1)
        )

    steps_before = get_elapsed_steps(percept.observation)
    steps_after = get_elapsed_steps(step_result.observation)
    assert_array_equal(steps_after, steps_before + 1)
    assert_array_equal(percept.first, steps_before == 0)
    assert_array_equal(percept.first[1:], step_result.done[:-1])
    assert_array_equal(percept.reward[1:], np.where(step_result.done, 0, step_result.reward)[:-1])
    assert set(steps_after[step_result.done]) == expected_lengths
    assert set(steps_after[step_result.terminated]) == {min(expected_lengths)}


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ppo+episodic*counts", "dqn"])
def test_scan_and_host_collectors_train_to_the_same_state(method, tmp_path):
    states = []
    for backend in ("compiled", "gymnasium"):
        run_directory = tmp_path / backend
        run = support.solve(
            "outrider/DeepSea10-v0", method, 896, backend=backend, out=run_directory
        )
        assert (run.backend, run.steps) == (backend, 896)
        states.append(support.load_training_state(run_directory))
    names = [name for name in states[0] if name.startswith("training.0.agent.")]
    assert names
    for name in names:
        assert_allclose(states[0][name], states[1][name], rtol=1e-3, atol=1e-4, err_msg=name)
