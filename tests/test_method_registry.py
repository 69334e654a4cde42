"""The registry of method names, and the builders that its entries refer to."""

import pytest
import toy_envs

from outrider.agents.on_policy import OnPolicy
from outrider.core.interfaces import map_components
from outrider.envs.analysis.metadata import inspect_env
from outrider.envs.factory import EnvFactory
from outrider.learners.ppo import PPO
from outrider.methods import factory, registry


@pytest.fixture(scope="module")
def metadata():
    return inspect_env(EnvFactory.from_env(toy_envs.Corridor, {}, 100), {})


def test_may_restore_states_is_true_only_for_restoring_methods(metadata):
    restoring = {name for name in registry.METHODS if factory.may_restore_states(name, metadata)}
    assert restoring == {"auto", "go-explore", "gene"}


def test_auto_does_not_restore_states_on_goal_environment():
    metadata = inspect_env(EnvFactory.from_env(toy_envs.make_goal_line, {}, 100), {})
    assert not factory.may_restore_states("auto", metadata)
    assert factory.may_restore_states("go-explore", metadata)


def test_new_method_needs_only_a_registry_entry(metadata, monkeypatch):
    spec = registry.MethodSpec("mine", "", "", "methods.on_policy:make_ppo", is_baseline=True)
    monkeypatch.setitem(registry.METHODS, spec.name, spec)
    agent, description = factory.build_method("mine+rnd", metadata)
    assert agent == factory.build_method("ppo+rnd", metadata)[0] and description == "mine+rnd"
    assert registry.get_baseline_name("mine+rnd") == "mine"


@pytest.mark.parametrize(
    ("name", "expected"), [(" DQN + rnd", "dqn"), ("rainbow", "ppo"), ("MyAgent", "ppo")]
)
def test_get_baseline_name_returns_unmodified_learner_or_ppo(name, expected):
    assert registry.get_baseline_name(name) == expected


def test_find_specs_distinguishes_method_from_bonus_with_same_name():
    assert registry.find_specs("etd") == [registry.METHODS["etd"]]
    assert registry.find_specs("MyAgent+etd*rnd") == [
        registry.BONUSES[name] for name in ("etd", "rnd")
    ]


def test_map_components_visits_innermost_first_and_keeps_unchanged_objects():
    agent, visited = OnPolicy(PPO()), []
    assert map_components(lambda component: visited.append(component) or component, agent) is agent
    assert visited[0] is agent.learner and visited[-1] is agent
    bounded = map_components(lambda component: component.with_upper_bounds(width=8), (agent,))[0]
    assert bounded == OnPolicy(PPO(width=8)) and bounded.rewards is agent.rewards


def test_modifier_applies_to_agent_inside_meta_controller(metadata):
    agent, _ = factory.build_method("agent57+rnd", metadata)
    assert len(agent.agent.rewards.bonuses) == 2
