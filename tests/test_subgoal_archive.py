"""The archive of policy-based Go-Explore, and its subgoal selection."""

from dataclasses import replace

import jax
import numpy as np
import pytest
import support
from gymnasium import spaces
from numpy.testing import assert_equal

import outrider
from outrider.core.pytrees import tree_take
from outrider.core.types import CELL_KEY, TimeStep
from outrider.goals.samplers import GoalAssignment, GoalSamplerInputs
from outrider.parts import GoalSpace, SubgoalArchive
from outrider.reproductions import claims

LINE_SPEC = support.make_spec(spaces.Box(0, 99, (1,)))


def make_observation(states):
    values = np.float32(states)[:, None]
    return {"observation": values, CELL_KEY: values // 10}


class ArchiveHarness:
    """Drives a `SubgoalArchive` on scalar states, with 1 cell per state unless `cell=` is set."""

    def __init__(self, sampler, spec=LINE_SPEC):
        probe_rollout = support.make_rollout(np.zeros((2, 1)))
        result = probe_rollout.outcome._replace(
            observation=tree_take(make_observation([0, 10]), (slice(None), None))
        )
        context = support.make_init_context(1)._replace(
            spec=spec, probe_rollout=probe_rollout._replace(outcome=result)
        )
        self.sampler, self.goal_metric = sampler, GoalSpace(radius=0.4).init(context)
        self.tree, self.carry = sampler.init(context, self.goal_metric), sampler.init_carry(context)

    def record_path(self, *states, is_episode_start=True):
        """Record the transitions between `states`, and return the proposed goals."""
        timestep = TimeStep(
            make_observation(states[:-1]), None, np.arange(len(states) - 1) < is_episode_start
        )
        self.tree, self.goals = _jit_propose_goals(
            self.sampler, self.tree, self.goal_metric, timestep, make_observation(states[1:])
        )
        return self.goals[:, 0]

    def index_by_state(self, values):
        cell_states = self.tree.states["observation"][:, 0].tolist()
        return {cell_states[cell]: values[cell] for cell in np.flatnonzero(self.tree.visit_counts)}

    @property
    def parents(self):
        return self.index_by_state(
            self.tree.states["observation"][self.tree.parent_index, 0].tolist()
        )

    def collect_subgoals(self, goal, *states):
        """Return the subgoal at each of `states`, for an attempt that starts mid-episode."""
        proposal_index, subgoals = np.flatnonzero(self.goals[:, 0] == goal)[:1], []
        for step, state in enumerate(states):
            timestep = TimeStep(make_observation([state]), None, np.array([False]))
            assignment = GoalAssignment(
                np.array([step == 0]), proposal_index, self.goals[proposal_index]
            )
            self.carry, subgoal = _jit_select_subgoal(
                self.sampler, self.tree, self.goal_metric, self.carry, timestep, assignment
            )
            subgoals.append(subgoal.item())
        return subgoals


def _propose_goals(sampler, tree, goal_metric, timestep, next_observation):
    inputs = GoalSamplerInputs(goal_metric, None, timestep, next_observation, None, 0, 0)
    return sampler.propose_goals(tree, inputs, 100 * sampler.proposal_count, jax.random.key(0))


_jit_propose_goals = jax.jit(_propose_goals, static_argnums=0)
_jit_select_subgoal = jax.jit(SubgoalArchive.select_subgoal, static_argnums=0)


def test_archive_keeps_shortest_loop_free_paths():
    archive = ArchiveHarness(SubgoalArchive(size=16))
    archive.record_path(0, 1, 2, 1, 3, 4, 5)
    assert archive.parents == {0: 0, 1: 0, 2: 1, 3: 1, 4: 3, 5: 4}
    archive.record_path(0, 4.2, 5, 6, 2, 2, 2)
    assert archive.parents == {0: 0, 1: 0, 2: 1, 3: 1, 4: 0, 5: 4, 6: 5}
    assert archive.index_by_state(archive.tree.depth.tolist()) == {
        0: 0,
        1: 1,
        2: 2,
        3: 2,
        4: 1,
        5: 2,
        6: 3,
    }


@pytest.mark.parametrize(("count_exponent", "expected_fraction"), [(1.0, 3 / 4), (2.0, 9 / 10)])
def test_goal_sampling_prefers_rarely_visited_cells(count_exponent, expected_fraction):
    # State 7 has 1 visit and state 0 has 7, so the base weights are 1 / 1.5 and 1 / 4.5.
    goals = ArchiveHarness(SubgoalArchive(count_exponent=count_exponent, size=16)).record_path(
        0, 0, 0, 7, 0, 0, 0, 0, 0
    )
    assert np.mean(goals == 7) == pytest.approx(expected_fraction, abs=0.025)


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        ([0, 1, 4, 2, 5, 6], [2, 3, 6, 4, 6, 6]),
        ([1, 2, 10, 11, 50, 3], [3, 4, 4, 4, 4, 5]),
        ([12, 11, 10, 2], [10, 2, 1, 4]),
        ([21, 20, 21, 0], [20, 0, 0, 2]),
    ],
    ids=["on chain", "leaves chain", "from branch", "from other root"],
)
def test_subgoal_is_subgoal_distance_ahead_on_chain(states, expected):
    archive = ArchiveHarness(SubgoalArchive(subgoal_distance=2, size=16))
    archive.record_path(0, 1, 2, 10, 11, 12, 12)
    archive.record_path(20, 21, 21, 21, 21, 21, 21)
    archive.record_path(0, 1, 2, 3, 4, 5, 6)
    assert archive.collect_subgoals(6, *states) == expected


def test_full_archive_evicts_most_visited_leaf_and_no_inner_node():
    archive = ArchiveHarness(SubgoalArchive(size=4))
    archive.record_path(0, 1, 1, 2, 2, 1, 3)
    archive.record_path(0, 0, 0, 0, 0, 1, 4)
    assert archive.parents == {0: 0, 1: 0, 3: 1, 4: 1}
    archive.record_path(0, 1, 4, 5, 6, 7, 3)
    assert archive.parents == {0: 0, 1: 0, 3: 1, 4: 1}


def test_user_cell_function_overrides_default_cells():
    spec = replace(LINE_SPEC, extras=(replace(LINE_SPEC.observations[0], path=(CELL_KEY,)),))
    archive = ArchiveHarness(SubgoalArchive(size=16), spec)
    archive.record_path(0, 5, 12, 19, 25, 11, 3)
    assert archive.parents == {0: 0, 12: 0, 25: 12}


@pytest.mark.extras
def test_subgoal_run_explores_and_resumes_identically(tmp_path):
    experiment = claims.get_claim("subgoals").make_experiments(False)[0]
    kwargs = {"method": experiment.method, "env_kwargs": experiment.env_kwargs, "progress": False}
    uninterrupted = outrider.solve(experiment.env, steps=16_000, out=tmp_path / "whole", **kwargs)
    outrider.solve(experiment.env, steps=8000, out=tmp_path / "halves", **kwargs)
    resumed = outrider.resume(tmp_path / "halves", steps=16_000, progress=False)
    assert_equal(
        support.load_training_state(resumed.out), support.load_training_state(uninterrupted.out)
    )
    assert uninterrupted.states_found > 90
