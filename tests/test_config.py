"""Starting a run from a settings file that the user has edited."""

import tomllib
from pathlib import Path

import pytest
import support
from numpy.testing import assert_equal

import outrider
from outrider.config.run_config import RunConfig
from outrider.config.runtime_arguments import RuntimeArguments
from outrider.parts import PPO, OnPolicy
from outrider.runner.config_resolution import resolve_config
from outrider.runner.context import create_context

CARTPOLE_ARGUMENTS = {"env": "CartPole-v1", "backend": "gymnasium"}


@pytest.fixture(scope="module")
def original_run(tmp_path_factory):
    return support.solve(
        **CARTPOLE_ARGUMENTS, seed=3, restore=False, out=tmp_path_factory.mktemp("first")
    ).out


@pytest.fixture
def load_edited_config(original_run, tmp_path):
    """Return a function that edits the settings of `original_run` and creates a run context."""

    def load_config(old="", new="", text=None, env=None, **flags):
        text = text or (original_run / "settings.toml").read_text()
        assert old in text
        (path := tmp_path / "edited.toml").write_text(text.replace(old, new))
        return create_context(*resolve_config(RuntimeArguments(env), path, None, **flags), {})

    return load_config


@pytest.mark.slow
def test_config_reproduces_run_and_flags_override_it(original_run, run_command):
    assert run_command(f"solve --config '{original_run}/settings.toml' --out same")[0] == 1
    assert_equal(
        support.load_training_state(Path("same")), support.load_training_state(original_run)
    )
    flags = "--seed 0 --restore --steps 600 --set clip_range=0.1 --out other"
    run_command(f"solve --config '{original_run}/settings.toml' {flags}")
    expected = tomllib.loads((original_run / "settings.toml").read_text())
    expected["agent"]["learner"]["clip_range"] = 0.1
    written = tomllib.loads(Path("other/settings.toml").read_text())
    assert written == expected | {"seed": 0, "restore": True, "steps": 600}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_config_accepts_common_encodings_and_newlines(encoding, newline, original_run, tmp_path):
    text = (
        (original_run / "settings.toml")
        .read_text()
        .replace("steps = 1000", "steps = 1e3  # für jetzt")
    )
    (tmp_path / "saved.toml").write_text(text, encoding, newline=newline)
    assert RunConfig.from_toml(tmp_path / "saved.toml") == RunConfig.from_toml(
        original_run / "settings.toml"
    )


def test_edited_setting_is_applied(load_edited_config):
    assert load_edited_config("width = 64", "width = 32").agent == OnPolicy(
        PPO(width=32), **support.SMALL_SETTINGS
    )


def test_omitted_settings_use_defaults(load_edited_config):
    text = 'env = "CartPole-v1"\nmethod = "ppo"\n[agent.learner]\nclip_range = 0.3'
    assert load_edited_config(text=text).agent == OnPolicy(PPO(clip_range=0.3))


def test_changing_method_ignores_stored_agent_table(load_edited_config):
    edited_context = load_edited_config('method = "ppo"', 'method = "ppo+recurrent"')
    for context in (edited_context, load_edited_config(method="ppo+recurrent")):
        assert context.agent == OnPolicy(PPO(recurrent=True))
        assert "table is for method ppo" in context.warnings[0]


def test_changing_env_drops_stored_env_kwargs(load_edited_config):
    edit = "[env_kwargs]", "[env_kwargs]\nsutton_barto_reward = true"
    assert load_edited_config(*edit).config.env_kwargs == {"sutton_barto_reward": True}
    assert load_edited_config(*edit, env="Acrobot-v1").config.env_kwargs == {}


def test_auto_keeps_agent_table_only_if_it_selects_same_methods(load_edited_config, tmp_path):
    context = create_context(
        RunConfig("FrozenLake-v1"), RuntimeArguments("FrozenLake-v1"), {"allowance": 777}
    )
    context.config.write_toml(tmp_path / "auto.toml")
    text = (tmp_path / "auto.toml").read_text()
    assert load_edited_config(text=text).method == context.method
    no_restore_context = load_edited_config(text=text, restore=False)
    assert "restore=False is set" in no_restore_context.state.reason and no_restore_context.warnings


def test_method_built_from_components_is_deserialized(load_edited_config):
    text = 'env = "CartPole-v1"\nmethod = "on_policy"\n'
    text += '[agent]\ntype = "on_policy"\n[agent.learner]\ntype = "ppo"\ndepth = 3'
    assert load_edited_config(text=text).agent == OnPolicy(PPO(depth=3))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seed = ", "sead = ", "'sead'. Did you mean seed"),
        ("seed = 3", 'seed = "3"', "edited.toml: seed must be"),
        ("restore = false", 'restore = "no"', "restore must be"),
        ("clip_range = ", "clip_rnage = ", "Did you mean learner.clip_range"),
        ("clip_range = ", "clip_range = -", "clip_range must be a number above 0"),
        ('type = "ppo"', 'type = "pp0"', "Unknown component"),
        ("[pixels]", "[pixels]\nsides = 3", "Did you mean pixels.side"),
        ("[env_kwargs]", "env_kwargs = 3", "env_kwargs must be"),
        ("[agent]", "[agnet]", "Did you mean agent"),
        ('env = "CartPole-v1"', "", "Name an environment"),
    ],
)
def test_invalid_config_error_names_the_setting(old, new, message, load_edited_config):
    with pytest.raises(outrider.OutriderError, match=message):
        load_edited_config(old, new)
