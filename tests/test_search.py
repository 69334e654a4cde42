"""Unit tests of the archive, and full searches on tasks that a random policy does not solve."""

import json
from contextlib import closing

import gymnasium
import numpy as np
import pytest
import toy_envs
from gymnasium import spaces
from test_restores import UnpicklableEnv

import outrider
from outrider.cli.main import main
from outrider.config.run_config import RunConfig
from outrider.config.runtime_arguments import RuntimeArguments
from outrider.core.types import CELL_KEY
from outrider.envs.analysis.restore_check import verify_restore
from outrider.envs.observations import HashedCellFunction
from outrider.go_explore import action_tree
from outrider.go_explore.archive import CellArchive, Trajectory
from outrider.go_explore.cell_selection import CellSelector
from outrider.go_explore.image_cells import FrameClusters
from outrider.go_explore.search import ArchiveSearch, SearchConfig
from outrider.go_explore.search_setup import create_search_environment
from outrider.runner.probing import probe_environment


class KeyCorridorImageEnv(gymnasium.Env):
    """An image of a corridor above a strip of noise.

    The agent starts in the middle and the key is at the left end. The right end gives reward 1 if
    the agent has the key.
    """

    observation_space = spaces.Box(0, 255, (32, 64, 3), np.uint8)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.has_key = 16, False
        return self.render_image(), {}

    def step(self, action):
        # The action mapping varies with the position, so repeating 1 action makes no progress.
        self.position = min(max(self.position + (action + self.position**2 // 5) % 3 - 1, 0), 31)
        self.has_key |= self.position == 0
        is_success = bool(self.has_key and self.position == 31)
        return self.render_image(), float(is_success), is_success, False, {}

    def render_image(self):
        image = np.zeros((32, 64, 3), np.uint8)
        image[:4, :4, 1] = 0 if self.has_key else 255
        image[8:16, 2 * self.position : 2 * self.position + 2, 2] = 255
        image[24:] = self.np_random.integers(256, size=(1, 8, 3)).repeat(8, 1)
        return image


class LivesEnv(gymnasium.Env):
    """Action 1 loses a life, and so does reaching `life_loss_position`."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Box(0, 20, (1,), np.float32)

    def __init__(self, life_loss_position=None):
        self.life_loss_position = life_loss_position

    def reset(self, *, seed=None, options=None):
        self.position, self.lives = 0, 50
        return np.zeros(1, np.float32), {"lives": self.lives}

    def step(self, action):
        self.position = min(self.position + 1 + int(action), 20)
        self.lives -= int(action or self.position == self.life_loss_position)
        is_success = self.position == 20
        return (
            np.float32([self.position]),
            float(is_success),
            is_success,
            False,
            {"lives": self.lives},
        )


def replay_result(env, result):
    env.reset(seed=result.seed)
    return sum(float(env.step(action)[1]) for action in result.actions)


def test_cell_stores_shortest_highest_return_and_most_recent_trajectories():
    archive = CellArchive(capacity=4, action_count=2)
    pairs = [(0, 5), (0, 6), (1, 9), (0, 4), (1, 12), (0, 13)]
    *_, highest_return, shortest, most_recent, _ = trajectories = [
        Trajectory(score=score, length=length) for score, length in pairs
    ]
    is_improvement = [
        archive.record_visit(7, 0, trajectory, is_rollout_end=True)[1]
        for trajectory in trajectories
    ]
    assert is_improvement == [True, False, True, True, False, False]
    assert archive.trajectories == [[shortest, highest_return, most_recent]]
    assert archive.visit_counts[0].tolist() == [6, 4]


def compute_cell_weights(cells, region_step_counts=(), **settings):
    """Return the selection weights of `cells`, each (region, score, length, visit count)."""
    archive = CellArchive(capacity=4, action_count=2)
    for key, (region, score, length, visit_count) in enumerate(cells):
        archive.record_visit(key, region, Trajectory(score=score, length=length))
        archive.visit_counts[key] = visit_count
    archive.region_step_counts[: len(region_step_counts)] = np.reshape(region_step_counts, (-1, 1))
    return CellSelector(**settings).compute_weights(archive).sum(-1)


def test_cell_selector_weights_match_reference_values():
    by_counts = compute_cell_weights([(0, 0, 1, 1), (1, 0, 1, 4)], by="counts", count_exponent=0.5)
    np.testing.assert_allclose(by_counts, [2 / 3, 1 / 3])
    # 2 cells share a region of weight 100^-2; the other region has weight 200^-2.
    by_regions = compute_cell_weights(
        [(0, 0, 1, 5), (0, 0, 1, 5), (1, 0, 1, 1)], region_step_counts=[0, 100], focus=2
    )
    np.testing.assert_allclose(by_regions, [0.4, 0.4, 0.2])
    by_depth = compute_cell_weights([(0, 0, 10, 1e9), (0, 0, 30, 1e9)], depth=np.log(3))
    np.testing.assert_allclose(by_depth, [1 / 4, 3 / 4])
    by_score = compute_cell_weights([(0, 0, 1, 1), (0, 8, 1, 1)], score_temperature=1 / np.log(3))
    np.testing.assert_allclose(by_score, [(1 / 2 + 1 / 4) / 2, (1 / 2 + 3 / 4) / 2])


def test_eviction_preserves_cell_to_region_mapping():
    archive = CellArchive(capacity=4, action_count=2)
    for key, region in enumerate([70, 80, 90, 80]):
        archive.record_visit(key, region, Trajectory(score=key))
    archive.region_step_counts[:3, 0] = 7, 8, 9
    archive.evict_cells(np.array([0, 3, 2, 1]), 0.25)
    assert (archive.cell_index_by_key, archive.region_index_by_key) == (
        {1: 0, 2: 1, 3: 2},
        {80: 0, 90: 1},
    )
    assert archive.region_step_counts[archive.region_indices[:3], 0].tolist() == [8, 9, 8]
    assert archive.region_step_counts[2, 0] == 0


def test_eviction_removes_at_least_min_count_cells():
    archive = CellArchive(capacity=4, action_count=2)
    for key in range(4):
        archive.record_visit(key, 0, Trajectory())
    archive.evict_cells(np.array([0, 3, 2, 1]), fraction=0.0, min_count=2)
    assert list(archive.cell_index_by_key) == [1, 2]


def test_image_cells_are_additive_in_objects_and_clustered_by_background():
    images = np.zeros((101, 100), int)
    for index, (player, enemy) in enumerate(np.ndindex(10, 10)):
        images[index, [player, 50 + enemy]] = 1
    images[-1, 90:] = 2
    clusters, rarest_entries = FrameClusters.create_empty(100).assign_clusters(images, 0.04)
    assert clusters.tolist() == [0] * 100 + [1]
    assert 10 <= len(set(rarest_entries[:100].tolist())) <= 22


def test_serialized_action_paths_share_prefixes():
    prefix = ((None, b"a"), b"b")
    tree, end_node_indices = action_tree.serialize_paths([(prefix, b"c"), None, (prefix, b"d")])
    assert (tree.parent_indices.tolist(), end_node_indices.tolist()) == ([-1, 0, 1, 1], [2, -1, 3])
    first_path, empty_path, second_path = action_tree.deserialize_paths(tree, end_node_indices)
    assert (first_path, empty_path, second_path) == ((prefix, b"c"), None, (prefix, b"d"))
    assert first_path[0] is second_path[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "target"),
    [
        ("outrider/DeepSea30-v0", 0.9899),
        ("outrider/SlipperyMaze-v0", 1),
        ("outrider/ContinuousMaze-v0", 1),
        ("outrider/NoisyMaze-v0", 1),
        ("MountainCar-v0", -199),
        ("Taxi-v4", 1),
    ],
)
def test_search_result_replays_to_reported_score(env, target):
    result = outrider.search(env, target_return=target, steps=40_000, progress=False)
    assert result.reached
    assert replay_result(gymnasium.make(env, **result.env_kwargs), result) == result.score


def test_search_step_count_includes_replayed_steps():
    executed_actions = []

    class StepCountingEnv(UnpicklableEnv):
        def step(self, action):
            executed_actions.append(action)
            return super().step(action)

    result = outrider.search(
        StepCountingEnv, target_return=1, steps=10**5, episode_limit=80, progress=False
    )
    assert (result.score, result.allowed["restores"]) == (1, "replay")
    assert result.steps + result.evaluation_steps == len(executed_actions)


def test_search_falls_back_to_replay_on_late_snapshot_failure():
    class FaultySnapshotEnv(toy_envs.Lock):
        def get_state(self):
            return self.position + 3 * (10 < self.position < 20)

        def set_state(self, state):
            self.position = state

    result = outrider.search(
        FaultySnapshotEnv, target_return=1, steps=10**5, episode_limit=80, progress=False
    )
    assert result.allowed["restores"] == "replay"
    assert replay_result(FaultySnapshotEnv(), result) == result.score == 1


def create_search(env, cell=None, **settings):
    _, backend, probe_result, _ = probe_environment(
        RunConfig("toy"), RuntimeArguments(env, cell=cell), {}
    )
    config = SearchConfig(**settings)
    restore_capability = verify_restore(backend.env_factory, backend.metadata, 0)
    return ArchiveSearch(
        config,
        create_search_environment(config, backend, probe_result.probe_rollout, restore_capability),
        seed=5,
    )


@pytest.mark.slow
@pytest.mark.parametrize("env", ["MountainCar-v0", "Taxi-v4", KeyCorridorImageEnv])
def test_search_continues_identically_after_load_state(env):
    uninterrupted, resumed = (create_search(env, env_count=4) for _ in range(2))
    with closing(uninterrupted.environment.envs), closing(resumed.environment.envs):
        uninterrupted.run_round()
        rebuild_steps = resumed.load_state(uninterrupted.get_state()) - (
            uninterrupted.best_trajectory.length if uninterrupted.best_trajectory else 0
        )
        assert (rebuild_steps > 0) == (
            uninterrupted.environment.restore_capability.restore_method == "snapshots"
        )
        for search in (uninterrupted, resumed):
            search.run_round()
        np.testing.assert_equal(resumed.get_state(), uninterrupted.get_state())


@pytest.mark.parametrize(("life_loss_position", "max_lives"), [(None, 50), (5, 49)])
def test_search_continues_past_life_loss_only_when_exhausted(life_loss_position, max_lives):
    search = create_search(lambda: LivesEnv(life_loss_position), env_count=4)
    search.run_round()
    assert {
        trajectory.lives
        for trajectories in search.archive.trajectories
        for trajectory in trajectories
    } == {50}
    assert len(search.archive) == (life_loss_position or 20)
    while life_loss_position and not search.best_trajectory and search.round_count < 8:
        search.run_round()
    assert search.best_trajectory.score == 1
    assert search.best_trajectory.lives <= max_lives


def test_user_cells_are_exact_and_slow_features_define_regions():
    environment = create_search(
        "MountainCar-v0",
        lambda observation, info: ("car", observation[0] > 0.3, observation[0] // 0.01),
    ).environment
    cells = [
        ("car", False, -50.0),
        ("car", False, -51.0),
        ("car", True, -50.0),
        ("bus", False, -50.0),
    ]
    rows = np.int32([HashedCellFunction(lambda *_, cell=cell: cell)(None, {}) for cell in cells])
    cell_keys, region_keys = environment.cell_encoder(
        {CELL_KEY: rows}, environment.cell_encoder.create_frame_clusters()
    )
    assert len(set(cell_keys.tolist())) == 4
    assert region_keys[0] == region_keys[1] != region_keys[2]


@pytest.mark.slow
def test_image_cells_refine_to_detect_key_and_ignore_noise():
    result = outrider.search(
        KeyCorridorImageEnv, target_return=1, steps=50_000, episode_limit=200, progress=False
    )
    assert replay_result(KeyCorridorImageEnv(), result) == result.score == 1
    assert result.cells < 3 * 64  # 32 positions with and without the key, at 3 levels


def test_archive_size_stays_within_capacity():
    search = create_search("Pendulum-v1", env_count=4, capacity=40)
    for _ in range(8):
        search.run_round()
        assert 20 < len(search.archive) <= 40


def test_search_command_writes_actions(tmp_path, capsys):
    arguments = [
        "search",
        "toy_envs:Lock-v0",
        "--target-return",
        "1",
        "--out",
        str(tmp_path),
        "--json",
    ]
    gymnasium.register("Lock-v0", toy_envs.Lock, max_episode_steps=80)
    assert main(arguments) == 0
    printed = json.loads(capsys.readouterr().out)
    assert json.loads((tmp_path / "found.json").read_text())["actions"] == printed["actions"]
    assert printed["score"] == 1
    assert main(arguments) == 2  # existing output is not overwritten


def test_resumed_search_equals_uninterrupted_search(tmp_path):
    arguments = {"env": "outrider/SlipperyMaze-v0", "target_return": 1e9, "progress": False}
    expected = outrider.search(**arguments, steps=9000)
    outrider.search(**arguments, steps=4000, out=tmp_path / "search")
    resumed = outrider.resume(tmp_path / "search", steps=9000, progress=False)
    assert (resumed.steps, resumed.cells) == (expected.steps, expected.cells)
    assert resumed.actions == expected.actions
    assert resumed.history[0]["steps"] < 4000 < resumed.history[-1]["steps"] == resumed.steps
    with pytest.raises(outrider.OutriderError, match="outrider resume"):
        outrider.search(**arguments, steps=4000, out=tmp_path / "search")


def test_resumed_search_requires_its_user_code(output_directory):
    outrider.search(toy_envs.Lock, steps=1500, target_return=1e9, out=output_directory)
    with pytest.raises(outrider.OutriderError, match="Pass it again as env="):
        outrider.resume(output_directory)
    assert outrider.resume(
        output_directory, env=toy_envs.Lock, target_return=1, steps=50_000
    ).reached


def test_trajectory_is_written_even_if_checkpoint_is_not(output_directory, monkeypatch):
    def fail_to_save(*arguments):
        raise outrider.OutriderError("disk full")

    monkeypatch.setattr("outrider.runner.training_loop.save_arrays", fail_to_save)
    with pytest.raises(outrider.OutriderError, match="disk full"):
        outrider.search("FrozenLake-v1", env_kwargs={"is_slippery": False}, out=output_directory)
    assert json.loads((output_directory / "found.json").read_text())["score"] == 1
