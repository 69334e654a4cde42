"""Per-agent Q-networks.

Consecutive agents with equal spaces form a group that shares one network, with a one-hot agent id
as an extra input.
"""

from dataclasses import replace
from itertools import groupby
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.core.interfaces import PolicyModel, UniformNoiseFunction
from outrider.core.pytrees import merge_leading_axes, tree_take
from outrider.core.spaces import ArraySpec, EnvironmentSpec
from outrider.core.types import ACTION_MASK_KEY, Action, Observation, TimeStep
from outrider.networks.layers import GRU, Linear, Torso
from outrider.networks.policy_model import NetworkConfig, NetworkPolicyModel, PolicyNetwork
from outrider.networks.preprocessing import ObservationPreprocessor
from outrider.teams.pettingzoo_adapter import AGENT_OBSERVATIONS_KEY, JOINT_MASK_KEY

_MASKED_SCORE = -1e9


class AgentQNetworks(PolicyModel):
    """The greedy joint policy. Its `spec` is that of the joint environment."""

    preprocessors: list[ObservationPreprocessor]  # one per group
    networks: list[PolicyNetwork]
    groups: tuple[tuple[int, ...], ...] = eqx.field(static=True)

    def __init__(
        self,
        spec: EnvironmentSpec,
        probe_observations: Observation,
        rng: np.random.Generator,
        width: int,
        is_recurrent: bool,
    ) -> None:
        """`probe_observations` has the leading axes [time, num_envs]."""
        self.spec = spec

        def get_space_signature(agent_index: int) -> Any:
            fields = [
                (f.path, f.shape, f.dtype, f.low, f.high)
                for f in self._get_local_specs(agent_index)
            ]
            return fields, self.spec.discrete_sizes[agent_index]

        agent_indices = range(len(self.spec.discrete_sizes))
        self.groups = tuple(
            tuple(group) for _, group in groupby(agent_indices, get_space_signature)
        )
        self.preprocessors = [
            ObservationPreprocessor.build(
                self._get_local_specs(group[0]),
                merge_leading_axes(self._stack_group_observations(group, probe_observations, np)),
            )
            for group in self.groups
        ]
        self.networks = [
            PolicyNetwork(
                Torso(
                    preprocessor,
                    (width,) * (1 if is_recurrent else 2),
                    rng,
                    extra_input_size=len(group),
                ),
                GRU(width, rng) if is_recurrent else None,
                Linear(width, self.spec.discrete_sizes[group[0]], rng, gain=0.01),
            )
            for preprocessor, group in zip(self.preprocessors, self.groups, strict=True)
        ]

    @classmethod
    def make_template(cls, spec: EnvironmentSpec, config: dict[str, Any]) -> AgentQNetworks:
        return cls(spec, spec.make_zero_observation(1, 1), np.random.default_rng(0), **config)

    def get_config(self) -> dict[str, Any]:
        network = self.networks[0]
        return {"width": len(network.head.weight), "is_recurrent": network.gru is not None}

    @property
    def carry_size(self) -> int:
        config = self.get_config()
        return int(len(self.spec.discrete_sizes) * config["width"] * config["is_recurrent"])

    def step(
        self,
        carry: Array,
        timestep: TimeStep,
        is_greedy: Array,
        sample_uniform: UniformNoiseFunction,
    ) -> tuple[Array, Action]:
        agent_count = len(self.spec.discrete_sizes)
        hidden = carry.reshape(len(carry), agent_count, self.carry_size // agent_count)
        observation = timestep.observation
        q_values, _, hidden = self.compute_q_values(
            self.networks, hidden, tree_take(observation, None)
        )
        actions = apply_action_mask(q_values[0], observation).argmax(-1)
        return hidden.reshape(carry.shape), Action(actions, jnp.zeros((len(carry), 0)))

    def compute_q_values(
        self, networks: list[PolicyNetwork], hidden: Array, observation: Observation
    ) -> tuple[Array, Array, Array]:
        """Unroll `networks` over `observation` [time, batch, ...].

        `hidden` is the initial state [batch, agents, hidden_size]. Returns (Q-values [time, batch,
        agents, actions], embeddings [time, batch, agents, width], final hidden state).
        """
        time_size, batch_size = observation[JOINT_MASK_KEY].shape[:2]
        max_action_count = max(self.spec.discrete_sizes)
        group_outputs = []
        for preprocessor, network, group in zip(
            self.preprocessors, networks, self.groups, strict=True
        ):
            zeros = jnp.zeros((time_size, batch_size * len(group)), bool)
            timestep = TimeStep(
                self._stack_group_observations(group, observation, jnp), zeros, zeros
            )
            agent_ids = jnp.tile(jnp.eye(len(group)), (time_size, batch_size, 1))
            group_hidden = merge_leading_axes(hidden[:, group[0] : group[-1] + 1])
            embedding, hidden_states = network.embed(
                preprocessor, group_hidden, timestep, agent_ids
            )
            q_values = network.head(embedding)
            q_values = jnp.pad(
                q_values, [(0, 0), (0, 0), (0, max_action_count - q_values.shape[-1])]
            )
            shape = time_size, batch_size, len(group)
            group_outputs.append(
                [x.reshape(*shape, x.shape[-1]) for x in (q_values, embedding, hidden_states)]
            )
        q_values, embedding, hidden_states = (
            jnp.concatenate(x, 2) for x in zip(*group_outputs, strict=True)
        )
        return q_values, embedding, hidden_states[-1]

    def update_normalizers(self, observation: Observation) -> AgentQNetworks:
        batch = {name: x[None] for name, x in observation.items()}
        pairs = zip(self.preprocessors, self.groups, strict=True)
        preprocessors = [
            preprocessor.update(
                merge_leading_axes(self._stack_group_observations(group, batch, jnp))
            )
            for preprocessor, group in pairs
        ]
        return eqx.tree_at(lambda agent_networks: agent_networks.preprocessors, self, preprocessors)

    def get_policy_model(self, agent_index: int, action_spec: ArraySpec) -> NetworkPolicyModel:
        """Return one agent's standalone model, with its id folded into the first layer's bias."""
        index = next(index for index, group in enumerate(self.groups) if agent_index in group)
        group = self.groups[index]
        preprocessor = self.preprocessors[index]
        network = self.networks[index]
        input_layer = network.torso.layers[0]
        agent_id_rows = preprocessor.vector_size + np.arange(len(group))
        folded_params = (
            np.delete(input_layer.weight, agent_id_rows, 0),
            input_layer.bias + input_layer.weight[agent_id_rows[agent_index - group[0]]],
        )
        network = eqx.tree_at(
            lambda x: (x.torso.layers[0].weight, x.torso.layers[0].bias), network, folded_params
        )
        mask_spec = ArraySpec(
            (ACTION_MASK_KEY,), action_spec.counts, "uint8", (0,), (1,), "continuous"
        )
        hidden_sizes = tuple(len(layer.bias) for layer in network.torso.layers)
        config = NetworkConfig(hidden_sizes, network.gru is not None)
        spec = EnvironmentSpec(self._get_local_specs(group[0]), (action_spec,), (mask_spec,))
        return NetworkPolicyModel(spec, preprocessor, network, config)

    def _get_joint_specs(self, agent_index: int) -> list[ArraySpec]:
        return [
            field
            for field in self.spec.observations
            if field.path[:2] == (AGENT_OBSERVATIONS_KEY, agent_index)
        ]

    def _get_local_specs(self, agent_index: int) -> tuple[ArraySpec, ...]:
        return tuple(
            replace(field, path=field.path[2:], noise_indices=(), time_indices=())
            for field in self._get_joint_specs(agent_index)
        )

    def _stack_group_observations(
        self, group: tuple[int, ...], observation: Observation, array_module: Any
    ) -> Observation:
        """Stack the group's observations [time, batch, ...] as [time, batch * len(group), ...]."""
        stacked_observations = {}
        for local_spec, *joint_specs in zip(
            self._get_local_specs(group[0]), *map(self._get_joint_specs, group), strict=True
        ):
            stacked = array_module.stack([observation[field.name] for field in joint_specs], 2)
            stacked_observations[local_spec.name] = stacked.reshape(
                len(stacked), -1, *local_spec.shape
            )
        return stacked_observations


def apply_action_mask(scores: Array, observation: Observation) -> Array:
    """Set the `scores` [..., agents, actions] of masked actions to `_MASKED_SCORE`."""
    return jnp.where(observation[JOINT_MASK_KEY].reshape(scores.shape) > 0, scores, _MASKED_SCORE)
