"""The policy model of a Q-network that outputs return distributions."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array

from outrider.core.interfaces import PolicyModel, UniformNoiseFunction
from outrider.core.spaces import EnvironmentSpec
from outrider.core.types import Action, ArrayLike, TimeStep
from outrider.networks.distributions import ActionDistribution
from outrider.networks.layers import Linear, Torso, combine_dueling_outputs
from outrider.networks.policy_model import NetworkConfig
from outrider.networks.preprocessing import ObservationPreprocessor


class DistributionalPolicyModel(PolicyModel):
    """Selects actions by the means of the return distributions of head 0, the task's.

    Attributes:
        preprocessor: Encodes observations.
        torso: The hidden layers.
        value: Outputs the state's logits [heads * atoms], or None if the network is not dueling.
        advantage: Outputs the actions' logits [heads * actions * atoms].
        support: The returns that the atoms of head 0 represent, [atoms].
        config: The architecture of the torso, and the softmax temperature of the Q-values.
    """

    preprocessor: ObservationPreprocessor
    torso: Torso
    value: Linear | None
    advantage: Linear
    support: ArrayLike
    config: NetworkConfig = eqx.field(static=True)

    @classmethod
    def make_template(
        cls, spec: EnvironmentSpec, config: dict[str, Any]
    ) -> DistributionalPolicyModel:
        network_config, rng = NetworkConfig.from_json(config["network"]), np.random.default_rng(0)
        preprocessor = ObservationPreprocessor.build(
            spec.policy_fields,
            spec.make_zero_observation(1),
            network_config.use_periodic_features,
            torso_config=network_config.torso_config,
        )
        width = network_config.hidden_sizes[-1]
        value_size = config["head_count"] * config["atom_count"]
        return cls(
            spec,
            preprocessor,
            Torso(preprocessor, network_config.hidden_sizes, rng),
            Linear(width, value_size, rng) if config["use_dueling"] else None,
            Linear(width, value_size * spec.action_count, rng),
            np.zeros(config["atom_count"], np.float32),
            network_config,
        )

    def get_config(self) -> dict[str, Any]:
        atom_count = len(self.support)
        return {
            "network": dataclasses.asdict(self.config),
            "head_count": len(self.advantage.bias) // (self.spec.action_count * atom_count),
            "atom_count": atom_count,
            "use_dueling": self.value is not None,
        }

    def step(
        self,
        carry: Array,
        timestep: TimeStep,
        is_greedy: Array,
        sample_uniform: UniformNoiseFunction,
    ) -> tuple[Array, Action]:
        embedding = self.torso(self.preprocessor(timestep.observation))
        shape = (len(embedding), -1, self.spec.action_count, len(self.support))
        logits = self.advantage(embedding).reshape(shape)
        if self.value is not None:
            logits = combine_dueling_outputs(self.value(embedding), logits)
        q_values = (jax.nn.softmax(logits[:, 0]) * self.support).sum(-1)
        distribution = ActionDistribution.from_head(
            self.spec, q_values / self.config.temperature, timestep.observation
        )
        return carry, distribution.sample_from_uniform(sample_uniform, is_greedy)
