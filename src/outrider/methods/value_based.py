"""Builders of the DQN-based methods, and modifiers that change their exploration."""

from dataclasses import replace
from typing import Any

from outrider.agents.off_policy import OffPolicy
from outrider.core.errors import OutriderError
from outrider.core.interfaces import Agent
from outrider.envs.analysis.metadata import EnvMetadata
from outrider.learners.c51 import Atoms
from outrider.learners.dqn import DQN
from outrider.learners.exploration_strategies import Bootstrap, StreamSwitching
from outrider.learners.opiq import OPIQ, TabularOPIQ
from outrider.learners.weight_noise import NoisyNets, ParameterNoise
from outrider.methods.bonuses import add_bonus
from outrider.methods.off_policy import make_off_policy_agent
from outrider.replay.prioritized import Priorities


def make_dqn(metadata: EnvMetadata) -> OffPolicy:
    return make_off_policy_agent(DQN(), metadata)


def make_noisy_dqn(metadata: EnvMetadata) -> OffPolicy:
    return make_off_policy_agent(DQN(epsilon=0.0, noise=NoisyNets()), metadata)


def make_rainbow(metadata: EnvMetadata) -> OffPolicy:
    learner = DQN(epsilon=0.0, noise=NoisyNets(), atoms=Atoms(), batch_size=32)
    return replace(make_off_policy_agent(learner, metadata), priorities=Priorities())


def make_bootstrapped_dqn(metadata: EnvMetadata) -> OffPolicy:
    """DQN with a bootstrapped ensemble and randomized priors.

    Here and in `make_opiq`, optimism must propagate over many steps, so the discount is not reduced
    for short episodes. `window` is 1, because an n-step return would skip the optimistic values of
    the intermediate states.
    """
    return OffPolicy(DQN(window=1, epsilon=0.0, explorer=Bootstrap()))


def make_opiq(metadata: EnvMetadata) -> OffPolicy:
    """OPIQ with short rollouts, because the counts are updated only between rollouts."""
    return OffPolicy(DQN(window=1, epsilon=0.01, explorer=OPIQ()), num_envs=8, rollout_size=32)


def make_tabular_opiq(metadata: EnvMetadata) -> OffPolicy:
    """Tabular OPIQ with one environment, since all that share a table select the same actions."""
    return OffPolicy(DQN(epsilon=0.0, explorer=TabularOPIQ()), num_envs=1, rollout_size=32)


def make_mulex(metadata: EnvMetadata) -> Agent:
    return add_bonus(make_off_policy_agent(DQN(explorer=StreamSwitching()), metadata), "counts")


def make_sid(metadata: EnvMetadata) -> Agent:
    """Scheduled Intrinsic Drive, which selects a policy for each eighth of an episode."""
    segment_steps = max((metadata.time_limit or 1000) // 8, 1)
    switching = StreamSwitching(0.5, segment_steps, use_fixed_duration=True)
    return add_bonus(make_off_policy_agent(DQN(explorer=switching), metadata), "sfc")


def apply_noisy_nets(agent: Agent, metadata: EnvMetadata) -> Agent:
    return _replace_action_selection(agent, "noisy", epsilon=0.0, noise=NoisyNets())


def apply_parameter_noise(agent: Agent, metadata: EnvMetadata) -> Agent:
    return _replace_action_selection(agent, "parameter-noise", epsilon=0.0, noise=ParameterNoise())


def apply_boltzmann(agent: Agent, metadata: EnvMetadata) -> Agent:
    return _replace_action_selection(agent, "boltzmann", epsilon=0.0, temperature=0.1)


def apply_epsilon_greedy(agent: Agent, metadata: EnvMetadata) -> Agent:
    return _replace_action_selection(agent, "epsilon", epsilon=DQN().epsilon, noise=None)


def _replace_action_selection(agent: Agent, name: str, **overrides: Any) -> Agent:
    if not (isinstance(agent, OffPolicy) and isinstance(agent.learner, DQN)):
        raise OutriderError(
            f"{name} changes DQN's action selection and requires a DQN learner, as in dqn+{name}."
        )
    if overrides.get("noise") and agent.learner.noise:
        raise OutriderError(f"{name} cannot be added: the weights are noisy already.")
    if overrides.get("noise") and not agent.learner.explorer.uses_network_values:
        raise OutriderError(
            f"{name} perturbs network weights, but this method selects actions by a table lookup."
        )
    return replace(agent, learner=replace(agent.learner, **overrides))
