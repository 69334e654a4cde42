"""The components that methods are built from, and the interfaces and records for writing new ones.

Importing this module imports JAX.
"""

from outrider.agents.bonus_schedule import BonusWeightSchedule
from outrider.agents.goal_conditioned import GoalPolicy, ShortHorizonHER
from outrider.agents.meta_controller import MetaControllerAgent
from outrider.agents.off_policy import OffPolicy
from outrider.agents.on_policy import OnPolicy
from outrider.agents.replay_schedule import ReplaySchedule
from outrider.agents.return_then_explore import RepeatedRandomPolicy, ReturnThenExplore
from outrider.agents.reward_streams import Rewards
from outrider.agents.tabular import TabularAgent
from outrider.bandits.sliding_window_ucb import SlidingWindowUCB
from outrider.bonuses.bonus import Bonus, NoveltyProduct
from outrider.bonuses.counts import Counts, EpisodicCounts
from outrider.bonuses.cts import CTS
from outrider.bonuses.dynamics import ICM, Disagreement, RIDEImpact
from outrider.bonuses.e3b import Elliptical
from outrider.bonuses.encoders import InverseDynamics, RandomEncoder
from outrider.bonuses.etd import ETD
from outrider.bonuses.model_training import OptimizerConfig
from outrider.bonuses.ngu import NeverGiveUp
from outrider.bonuses.normalizers import OptimisticPPONormalizer, ReturnNormaliser, Standardiser
from outrider.bonuses.pixel_cnn import PixelCNN
from outrider.bonuses.quantization import ImageQuantizer
from outrider.bonuses.re3 import RE3
from outrider.bonuses.rnd import RND, NoveltyDifference
from outrider.bonuses.state_hash import StateHash
from outrider.bonuses.successor_features import SuccessorFeatureControl
from outrider.bonuses.trajectory_replay import TrajectoryReplay
from outrider.core.interfaces import (
    Agent,
    Component,
    GoalRewardFunction,
    InitContext,
    Measure,
    PolicyModel,
)
from outrider.core.learner_interfaces import (
    OffPolicyLearner,
    OnPolicyLearner,
    ReplayBatch,
    RewardStreamParams,
)
from outrider.core.spaces import ArraySpec, EnvironmentSpec
from outrider.core.types import (
    Action,
    BehaviorInfo,
    Observation,
    Rollout,
    SelectedGoals,
    StepResult,
    TimeStep,
)
from outrider.curricula.base import CurriculumAgent
from outrider.curricula.gene import GENE
from outrider.envs.vector.backend import Backend, BackendContext
from outrider.envs.vector.base import VectorEnv
from outrider.go_explore.backward_algorithm import BackwardAlgorithm
from outrider.go_explore.demonstrations import DemonstrationConfig
from outrider.go_explore.method import GoExplore
from outrider.go_explore.search import SearchConfig
from outrider.goals.embedding import TemporalEmbedding
from outrider.goals.goal_space import GoalSpace
from outrider.goals.samplers import MEGA, NoveltyQueue, SkewFit
from outrider.goals.subgoal_archive import SubgoalArchive
from outrider.learners.acer import ACER
from outrider.learners.c51 import Atoms
from outrider.learners.categorical_sac import CategoricalSAC
from outrider.learners.dqn import DQN
from outrider.learners.exploration_strategies import Bootstrap, StreamSwitching
from outrider.learners.opiq import OPIQ, TabularOPIQ
from outrider.learners.policy_family import PolicyFamily
from outrider.learners.ppo import PPO
from outrider.learners.q_actor_critic import DDPG, SAC, TD3
from outrider.learners.r2d2 import R2D2
from outrider.learners.self_imitation import SelfImitationPPO
from outrider.learners.weight_noise import NoisyNets, ParameterNoise
from outrider.methods.schedule import MethodSchedule, Stage
from outrider.networks.distributions import ActionDistribution
from outrider.networks.policy_model import NetworkConfig, NetworkPolicyModel
from outrider.replay.buffer import ReplayBuffer
from outrider.replay.cell_uniform import CellUniformSampler
from outrider.replay.her import HER
from outrider.replay.prioritized import Priorities
from outrider.replay.sampler import ReplaySampler, ReplaySamples, StoredRollout, UniformSampler
from outrider.replay.top_return import TopReturnSampler
from outrider.tabular.posterior import PSRL, EpistemicRisk
from outrider.tabular.ucrl import UCRL2, UCRLV

__all__ = [
    "ACER",
    "CTS",
    "DDPG",
    "DQN",
    "ETD",
    "GENE",
    "HER",
    "ICM",
    "MEGA",
    "OPIQ",
    "PPO",
    "PSRL",
    "R2D2",
    "RE3",
    "RND",
    "SAC",
    "TD3",
    "UCRL2",
    "UCRLV",
    "Action",
    "ActionDistribution",
    "Agent",
    "ArraySpec",
    "Atoms",
    "Backend",
    "BackendContext",
    "BackwardAlgorithm",
    "BehaviorInfo",
    "Bonus",
    "BonusWeightSchedule",
    "Bootstrap",
    "CategoricalSAC",
    "CellUniformSampler",
    "Component",
    "Counts",
    "CurriculumAgent",
    "DemonstrationConfig",
    "Disagreement",
    "Elliptical",
    "EnvironmentSpec",
    "EpisodicCounts",
    "EpistemicRisk",
    "GoExplore",
    "GoalPolicy",
    "GoalRewardFunction",
    "GoalSpace",
    "ImageQuantizer",
    "InitContext",
    "InverseDynamics",
    "Measure",
    "MetaControllerAgent",
    "MethodSchedule",
    "NetworkConfig",
    "NetworkPolicyModel",
    "NeverGiveUp",
    "NoisyNets",
    "NoveltyDifference",
    "NoveltyProduct",
    "NoveltyQueue",
    "Observation",
    "OffPolicy",
    "OffPolicyLearner",
    "OnPolicy",
    "OnPolicyLearner",
    "OptimisticPPONormalizer",
    "OptimizerConfig",
    "ParameterNoise",
    "PixelCNN",
    "PolicyFamily",
    "PolicyModel",
    "Priorities",
    "RIDEImpact",
    "RandomEncoder",
    "RepeatedRandomPolicy",
    "ReplayBatch",
    "ReplayBuffer",
    "ReplaySampler",
    "ReplaySamples",
    "ReplaySchedule",
    "ReturnNormaliser",
    "ReturnThenExplore",
    "RewardStreamParams",
    "Rewards",
    "Rollout",
    "SearchConfig",
    "SelectedGoals",
    "SelfImitationPPO",
    "ShortHorizonHER",
    "SkewFit",
    "SlidingWindowUCB",
    "Stage",
    "Standardiser",
    "StateHash",
    "StepResult",
    "StoredRollout",
    "StreamSwitching",
    "SubgoalArchive",
    "SuccessorFeatureControl",
    "TabularAgent",
    "TabularOPIQ",
    "TemporalEmbedding",
    "TimeStep",
    "TopReturnSampler",
    "TrajectoryReplay",
    "UniformSampler",
    "VectorEnv",
]
