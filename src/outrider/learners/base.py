"""The settings and methods that the built-in learners share."""

from collections.abc import Callable
from typing import Any

import equinox as eqx

from outrider.core.errors import OutriderError
from outrider.core.interfaces import Component, InitContext, PolicyModel
from outrider.core.learner_interfaces import OffPolicyLearner
from outrider.core.spaces import EnvironmentSpec
from outrider.core.types import Observation
from outrider.core.validation import (
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)
from outrider.networks.optimizer import FlatOptimizer, make_adam
from outrider.networks.policy_model import NetworkConfig, NetworkPolicyModel
from outrider.networks.preprocessing import TorsoConfig
from outrider.networks.user_networks import UserCode


class NetworkLearner(Component):
    """Base of the learners whose state is a `NamedTuple` with a network in `policy_model`.

    Attributes:
        learning_rate: Learning rate of the optimizer.
        width: Units per hidden layer.
        depth: Number of hidden layers.
        waves: Whether to add periodic features of continuous observations.
        text_size: Size of the embedding of each text field. 0 ignores text.
        grid_channels: Features per cell of a categorical grid, if the observation has text.
        encoder: An Equinox module that maps one raw observation to a vector, in place of the
            built-in encoders.
        torso: A class or function that builds an Equinox module from `(input_size, output_size,
            key)`, in place of the hidden layers.
    """

    learning_rate: PositiveFloat = 1e-3
    width: PositiveInt = 64
    depth: PositiveInt = 2
    waves: bool = False
    # Keyword-only, so that they do not shift the positional arguments of subclasses.
    text_size: NonNegativeInt = eqx.field(default=TorsoConfig.text_size, kw_only=True)
    grid_channels: PositiveInt = eqx.field(default=TorsoConfig.grid_channels, kw_only=True)
    encoder: eqx.Module | None = eqx.field(default=None, kw_only=True)
    torso: Callable[..., Any] | None = eqx.field(default=None, kw_only=True)

    def __check_init__(self) -> None:
        if self.torso is not None and (
            isinstance(self.torso, eqx.Module) or not callable(self.torso)
        ):
            raise OutriderError(
                "torso must be a class or function that builds a module from (input_size, "
                f"output_size, key), not {self.torso!r:.80}. Pass a module instance as encoder."
            )

    @property
    def torso_config(self) -> TorsoConfig:
        encoder, torso = (None if x is None else UserCode(x) for x in (self.encoder, self.torso))
        return TorsoConfig(self.text_size, self.grid_channels, encoder, torso)

    def update_normalizers(self, state: Any, observation: Observation) -> Any:
        return state._replace(policy_model=state.policy_model.update_normalizers(observation))

    def get_policy_model(self, state: Any) -> PolicyModel:
        policy_model: PolicyModel = state.policy_model
        return policy_model

    def _build_policy_model(self, context: InitContext, **config_fields: Any) -> NetworkPolicyModel:
        """`config_fields` are the fields of `NetworkConfig` that are not settings of this class."""
        hidden_sizes = (self.width,) * self.depth
        config = NetworkConfig(
            hidden_sizes,
            use_periodic_features=self.waves,
            torso_config=self.torso_config,
            **config_fields,
        )
        return NetworkPolicyModel.build(
            context.spec, config, context.probe_observations, context.rng
        )


class QLearner(NetworkLearner, OffPolicyLearner):
    """Base of the learners that train Q-values by Adam, against a target network.

    Attributes:
        weight_decay: Weight decay of the optimizer.
        tau: Polyak averaging rate of the target network.
    """

    weight_decay: NonNegativeFloat = 0.0
    tau: Fraction = 0.02

    @property
    def _optimizer(self) -> FlatOptimizer:
        return make_adam(self.learning_rate, weight_decay=self.weight_decay)


def get_discrete_action_count(spec: EnvironmentSpec, learner_name: str) -> int:
    """Return the number of actions. Raise `OutriderError` unless the space is one `Discrete`."""
    if not spec.action_count:
        raise OutriderError(
            f"{learner_name} computes a Q-value per action, so it requires a single Discrete "
            "action space. Use sac for continuous actions, or ppo for any action space."
        )
    return spec.action_count
