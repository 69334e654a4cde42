"""Claims, experiments and the `reproduce` command."""

import dataclasses
import functools
import json
from contextlib import closing

import numpy as np
import pytest

from outrider.cli.main import main
from outrider.config.overrides import apply_overrides
from outrider.config.run_config import RunConfig
from outrider.config.runtime_arguments import RuntimeArguments
from outrider.envs.analysis.restore_check import RestoreCapability
from outrider.methods.factory import build_method
from outrider.methods.registry import METHODS, MODIFIERS, STANDALONE_APIS
from outrider.reproductions import claims, experiment
from outrider.reproductions.claim import compute_confidence_half_width
from outrider.reproductions.metrics import MetricRecorder, compute_entropy


def test_entropy_and_confidence_interval_match_reference_values():
    assert compute_entropy(np.array([[2, 1], [1, 0]])) == pytest.approx(1.5 * np.log(2))
    assert compute_confidence_half_width(np.array([1.0, 3.0])) == pytest.approx(12.706, abs=1e-3)


@pytest.mark.parametrize("name", claims.list_claim_names())
def test_claim_fails_when_all_values_are_zero(name):
    claim = claims.get_claim(name)
    known_methods = {*METHODS, *MODIFIERS, *STANDALONE_APIS}
    known_methods |= {"bonus-benchmark", "value-exploration"}
    assert claim.method in known_methods and claim.seconds <= 300
    for is_full_size in (False, True):
        assert not claim.check_values(
            {
                config.name: np.zeros(config.seed_count)
                for config in claim.make_experiments(is_full_size)
            }
        )


@functools.cache
def get_env_metadata(env, **env_kwargs):
    return RuntimeArguments(env).inspect_environment(RunConfig(env, env_kwargs=env_kwargs))[1]


@pytest.mark.parametrize("is_full_size", [False, True])
@pytest.mark.parametrize("name", claims.list_claim_names())
def test_claim_methods_and_settings_resolve(name, is_full_size):
    claim = claims.get_claim(name)
    experiments = claim.make_experiments(is_full_size)
    assert len({config.name for config in experiments}) == len(experiments)
    trials = [trial for config in experiments for trial in config.tuning_trials]
    for config in experiments + trials:
        if callable(method := config.method):
            continue
        if isinstance(method, str):
            # A built-in task replaces an environment that needs an extra.
            needs_extra = claim.requires or config.env.startswith("ALE/")
            env = "outrider/FourRooms-v0" if needs_extra else config.env
            metadata = get_env_metadata(env, **config.env_kwargs)
            method, _ = build_method(method, metadata, RestoreCapability("snapshots"))
        apply_overrides(method, config.settings)


def test_reproduce_lists_claims_and_suggests_names(capsys):
    assert main(["reproduce", "--json"]) == 0
    listed_claims = json.loads(capsys.readouterr().out)["claims"]
    assert {claim["method"] for claim in listed_claims} == {
        "novelty-pursuit",
        "her",
        "skew-fit",
        "go-explore",
        "ngu",
        "agent57",
        "noisy",
        "opiq",
        "tabular-opiq",
        "mulex",
        "sid",
        "optimistic-ppo",
        "bonus-benchmark",
        "value-exploration",
        "ucrl-v",
        "epistemic-risk",
        "gene",
        "trajectory-replay",
        *STANDALONE_APIS,
    }
    assert main(["reproduce", "entrop"]) == 2
    assert "Did you mean entropy or low-entropy?" in capsys.readouterr().err


@pytest.mark.extras
def test_reproduce_fails_claim_with_too_few_steps(output_directory, capsys):
    command = ["reproduce", "bit-flipping", "--steps", "1500", "--seed", "7", "--json"]
    assert main([*command, "--out", str(output_directory)]) == 1
    report = json.loads(capsys.readouterr().out)
    assert not report["holds"] and (output_directory / "bit-flipping.png").stat().st_size > 5000
    assert [(row["seed"], row["value"]) for row in report["rows"]] == 2 * [
        (seed, 0) for seed in range(7, 12)
    ]


def test_restored_recorder_has_no_visits_without_position_function():
    claim = claims.get_claim("opiq")
    config = claim.make_experiments(False)[0]
    with closing(
        MetricRecorder(claim, config, experiment.create_experiment_context(config, 0))
    ) as recorder:
        recorder.load_state(recorder.get_state())
        assert recorder.get_result().visits == []


@pytest.mark.slow
def test_resumed_experiment_matches_uninterrupted_experiment(tmp_path, monkeypatch):
    claim, checkpoint_path = claims.get_claim("entropy"), tmp_path / "study.safetensors"
    config = dataclasses.replace(claim.make_experiments(False)[-1], steps=6000)
    expected = experiment.run_experiment(claim, config, [0, 1], checkpoint_path)
    assert expected[0].visits != expected[1].visits
    add_rollout = MetricRecorder.add_rollout

    def interrupt_halfway(recorder, *arguments):
        if len(recorder.result.curve) == 5:
            raise KeyboardInterrupt
        add_rollout(recorder, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("outrider.runner.training_loop._SAVE_SECONDS", 0)
        patch.setattr("outrider.runner.training_loop._MIN_SAVE_INTERVAL_FACTOR", 0)
        patch.setattr(MetricRecorder, "add_rollout", interrupt_halfway)
        experiment.run_experiment(claim, config, [0, 1], checkpoint_path)
    assert (
        checkpoint_path.exists()
        and experiment.run_experiment(claim, config, [0, 1], checkpoint_path) == expected
    )
