"""Comparisons run locally and on a two-node Ray cluster, and searches on that cluster."""

import ipaddress
import os
import subprocess
import sys
import threading
import time

import psutil
import pytest
import safetensors.numpy
import support
import toy_envs
from numpy.testing import assert_equal

import outrider
from outrider.go_explore.search import ArchiveSearch

COMMON_ARGUMENTS = {
    "steps": 1000,
    "settings": support.SMALL_SETTINGS,
    "restore": False,
    "progress": False,
}
ENVS = {"corridor": toy_envs.Corridor}


def load_policy_weights(comparison):
    paths = (comparison.out / run.folder / "policy.safetensors" for run in comparison.runs)
    return [safetensors.numpy.load_file(path) for path in paths]


@pytest.mark.slow
def test_compare_adds_baseline_survives_crash_and_resumes(output_directory, tmp_path):
    def make_env_or_crash(marker_path=tmp_path / "should_crash"):
        if marker_path.exists() and os.getpid() != int(marker_path.read_text()):
            marker_path.unlink()
            os._exit(7)
        return toy_envs.Corridor()

    (tmp_path / "should_crash").write_text(str(os.getpid()))
    arguments = {"seeds": 1, "workers": 1, "out": output_directory, **COMMON_ARGUMENTS}
    first = outrider.compare({"=1+1": make_env_or_crash}, ["ppo+counts"], **arguments)
    assert [run.method for run in first.runs] == ["ppo", "ppo+counts"]
    assert [run.error for run in first.runs] == ["The subprocess ended with exit code 7.", ""]
    second = outrider.compare({"=1+1": make_env_or_crash}, ["ppo+counts"], **arguments)
    assert (second.runs[0].error, second.runs[1]) == ("", first.runs[1])
    assert "'=1+1,ppo+counts,ppo,1,0" in (output_directory / "summary.csv").read_text()
    assert "P(improvement)" in (output_directory / "report.html").read_text("utf-8")
    with pytest.raises(outrider.OutriderError, match="steps=1000"):
        outrider.compare({"=1+1": make_env_or_crash}, ["ppo+counts"], **arguments | {"steps": 2000})


@pytest.mark.parametrize(
    ("flags", "expected_text"),
    [
        ("--envs CartPole-v1 --methods ppo+rdn", "rnd"),
        ("--envs CartPol-v1 --methods ppo", "CartPole-v1"),
        ("--envs CartPole-v1 --methods ppo --seeds 0", "seeds"),
        ("--envs CartPole-v1 --methods ppo --set dqn:width=8", "dqn"),
    ],
)
def test_compare_rejects_invalid_input_before_any_run(flags, expected_text, run_command, tmp_path):
    exit_code, _, errors = run_command(f"compare {flags}")
    assert (exit_code, expected_text in errors, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.extras
def test_local_ray_listens_on_loopback_only_and_disables_usage_stats():
    script = """
import psutil, sys, outrider
addresses, lines = set(), set()
def record_processes(metrics):
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        try:
            addresses.update(c.laddr.ip for c in process.net_connections() if c.status == "LISTEN")
            lines.add(" ".join(process.cmdline()))
        except psutil.NoSuchProcess:
            pass
outrider.search(
    "FrozenLake-v1", target_return=1, ray="local", callback=record_processes, progress=False
)
from ray._common.usage import usage_lib
assert not usage_lib.usage_stats_enabled()
assert any("ray::_RayEnvActor" in line for line in lines)
assert all("--disable-frontend" in line for line in lines if "dashboard/dashboard.py" in line)
print(*addresses)
"""
    addresses = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120)
    listening = [
        ipaddress.ip_address(address.removeprefix("::ffff:")) for address in addresses.split()
    ]
    assert listening
    assert all(address.is_loopback for address in listening), listening


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        from ray.cluster_utils import Cluster

        node = {"num_cpus": 1, "node_ip_address": "127.0.0.1"}
        nodes = Cluster(True, head_node_args={"include_dashboard": False, **node})
        nodes.add_node(**node)
        yield nodes
        nodes.shutdown()


def find_processes(node, title):
    """Return the processes of `node` whose command line contains the task or actor `title`."""
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    return [
        process
        for process in raylet.children(recursive=True)
        if title in " ".join(process.as_dict()["cmdline"] or "")
    ]


@pytest.mark.extras
def test_search_keeps_all_cells_when_ray_worker_dies(cluster, monkeypatch):
    run_round, killed_processes, archive_sizes = ArchiveSearch.run_round, [], []

    def run_round_and_kill_workers(self, *round_arguments):
        previous_cells = set(self.archive.cell_index_by_key)
        if self.round_count == 1:
            killed_processes.extend(
                process
                for node in cluster.list_all_nodes()
                for process in find_processes(node, "::_RayEnvActor")
            )
            for process in killed_processes:
                process.kill()
        run_round(self, *round_arguments)
        assert previous_cells <= set(self.archive.cell_index_by_key)
        archive_sizes.append(len(previous_cells))

    monkeypatch.setattr(ArchiveSearch, "run_round", run_round_and_kill_workers)
    arguments = {"ray": cluster.address, "workers": 3, "progress": False}
    result = outrider.search(lambda: toy_envs.make_lock(length=60), target_return=1, **arguments)
    assert (len(killed_processes) >= 2, archive_sizes[1] > 1, result.reached) == (True, True, True)


@pytest.mark.extras
def test_solve_on_ray_matches_local_result(cluster, tmp_path):
    for name, ray in (("local", None), ("ray", cluster.address)):
        support.solve(toy_envs.Corridor, ray=ray, out=tmp_path / name)
    assert_equal(*(support.load_training_state(tmp_path / name) for name in ("local", "ray")))


@pytest.mark.extras
def test_compare_on_ray_matches_local_result_when_node_dies(cluster, tmp_path):
    [node] = cluster.worker_nodes

    def kill_node():
        while not find_processes(node, "::_run_on_node"):
            time.sleep(0.1)
        cluster.remove_node(node, allow_graceful=False)

    local_result = outrider.compare(
        ENVS, ["ppo+counts"], seeds=2, out=tmp_path / "local", **COMMON_ARGUMENTS
    )
    threading.Thread(target=kill_node, daemon=True).start()
    ray_result = outrider.compare(
        ENVS, ["ppo+counts"], seeds=2, out=tmp_path / "ray", ray=cluster.address, **COMMON_ARGUMENTS
    )
    assert not cluster.worker_nodes
    assert [run.error for run in ray_result.runs] == [""] * 4
    assert_equal(load_policy_weights(ray_result), load_policy_weights(local_result))
    assert [row.iqm for row in ray_result.rows] == [row.iqm for row in local_result.rows]
