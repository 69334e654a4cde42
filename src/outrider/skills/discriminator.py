"""An intrinsic reward for trajectories from which a discriminator can infer the skill."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.bonuses.model_training import ModelTrainState, OptimizerConfig
from outrider.core.interfaces import InitContext, Measure
from outrider.core.pytrees import merge_leading_axes
from outrider.core.types import ArrayLike, Rollout, TimeStep
from outrider.core.validation import PositiveInt
from outrider.networks.distributions import select_by_index
from outrider.networks.layers import GRU, Linear, Torso
from outrider.networks.policy_model import PolicyNetwork
from outrider.networks.preprocessing import ObservationPreprocessor

SKILL_KEY = "skill"
_ESTIMATE_DECAY = 0.7  # per rollout; affects only the reported `bits`


class SkillDiscriminatorState(NamedTuple):
    preprocessor: ObservationPreprocessor
    discriminator: ModelTrainState
    hidden: ArrayLike  # [num_envs, width]
    log_ratio: ArrayLike  # [num_envs]: log q - log p at the current step of the episode
    decayed_sums: ArrayLike  # [2]: decayed sums of final log ratios and of episode counts

    @property
    def bits(self) -> float:
        """A lower bound on the mutual information between skill and trajectory, in bits.

        The bound holds because each episode is scored before the discriminator trains on it.
        """
        return float(self.decayed_sums[0] / max(self.decayed_sums[1], 1e-9) / math.log(2))


class SkillDiscriminator(Measure):
    """Gives each episode the return log q(skill | observations) - log p(skill).

    The reward of a step is the increment of that log ratio.

    Attributes:
        whole: Whether the discriminator q reads the whole episode with a GRU. If False, it sees
            only the final observation.
        width: Hidden layer size.
        optimizer: The discriminator's optimizer. Its `batch_size` counts environments.
    """

    whole: bool = True
    width: PositiveInt = 64
    optimizer: OptimizerConfig = OptimizerConfig(learning_rate=5e-3, batch_size=16)

    def init(self, context: InitContext) -> SkillDiscriminatorState:
        *observation_specs, skill_spec = context.spec.observations
        probe_observations, rng = context.probe_observations, context.rng
        preprocessor = ObservationPreprocessor.build(
            observation_specs, probe_observations, use_periodic_features=True
        )
        discriminator = PolicyNetwork(
            Torso(preprocessor, (self.width,), rng),
            GRU(self.width, rng) if self.whole else None,
            Linear(self.width, skill_spec.counts[0], rng, gain=0.01),
        )
        hidden = np.zeros((context.num_envs, self.width * self.whole), np.float32)
        zeros = np.zeros(context.num_envs, np.float32), np.zeros(2, np.float32)
        return SkillDiscriminatorState(
            preprocessor, self.optimizer.init(discriminator), hidden, *zeros
        )

    def score(
        self, state: SkillDiscriminatorState, rollout: Rollout
    ) -> tuple[SkillDiscriminatorState, Array]:
        is_first, result = rollout.percept.first, rollout.outcome
        sequences = TimeStep(result.observation, result.reward, is_first), result.done

        def compute_log_ratio(
            discriminator: PolicyNetwork, hidden: Array, timesteps: TimeStep, done: Array
        ) -> tuple[Array, Array]:
            embedding, hidden = discriminator.embed(state.preprocessor, hidden, timesteps)
            log_probabilities = jax.nn.log_softmax(discriminator.head(embedding))
            log_probability = select_by_index(log_probabilities, timesteps.observation[SKILL_KEY])
            log_ratio = log_probability + math.log(log_probabilities.shape[-1])
            return log_ratio * (done | self.whole), hidden[-1]

        def swap_time_and_env_axes(tree: tuple[TimeStep, Array]) -> tuple[TimeStep, Array]:
            return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)

        def compute_loss(
            discriminator: PolicyNetwork, hidden: Array, sequences: tuple[TimeStep, Array]
        ) -> Array:
            return -compute_log_ratio(discriminator, hidden, *swap_time_and_env_axes(sequences))[0]

        log_ratio, hidden = compute_log_ratio(state.discriminator.params, state.hidden, *sequences)
        previous_log_ratio = jnp.where(is_first, 0, jnp.vstack([state.log_ratio, log_ratio[:-1]]))
        discriminator = self.optimizer.train_epoch(
            state.discriminator, compute_loss, state.hidden, swap_time_and_env_axes(sequences)
        )
        episode_sums = jnp.stack([(log_ratio * result.done).sum(), result.done.sum()])
        preprocessor = state.preprocessor.update(merge_leading_axes(result.observation))
        decayed_sums = _ESTIMATE_DECAY * state.decayed_sums + episode_sums
        state = SkillDiscriminatorState(
            preprocessor, discriminator, hidden, log_ratio[-1], decayed_sums
        )
        return state, log_ratio - previous_log_ratio
