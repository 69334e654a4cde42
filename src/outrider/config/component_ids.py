"""The id under which each built-in component is stored, as `type = ID` in `settings.toml`.

An id is part of the stored format: a class may move or be renamed, but its id never changes.
Classes are imported on use, and a file can name no class that is not listed here.
"""

import pkgutil
from typing import Any

from outrider.core.errors import make_unknown_name_error

COMPONENT_PATHS = {
    "bonus_weight_schedule": "agents.bonus_schedule:BonusWeightSchedule",
    "demonstration": "go_explore.demonstrations:DemonstrationConfig",
    "goal_policy": "agents.goal_conditioned:GoalPolicy",
    "short_horizon_her": "agents.goal_conditioned:ShortHorizonHER",
    "meta_controller_agent": "agents.meta_controller:MetaControllerAgent",
    "off_policy": "agents.off_policy:OffPolicy",
    "on_policy": "agents.on_policy:OnPolicy",
    "replay_schedule": "agents.replay_schedule:ReplaySchedule",
    "repeated_random_policy": "agents.return_then_explore:RepeatedRandomPolicy",
    "return_then_explore": "agents.return_then_explore:ReturnThenExplore",
    "reward_streams": "agents.reward_streams:Rewards",
    "tabular_agent": "agents.tabular:TabularAgent",
    "sliding_window_ucb": "bandits.sliding_window_ucb:SlidingWindowUCB",
    "bonus": "bonuses.bonus:Bonus",
    "difference_normalizer": "bonuses.normalizers:DifferenceNormalizer",
    "novelty_product": "bonuses.bonus:NoveltyProduct",
    "optimistic_ppo_normalizer": "bonuses.normalizers:OptimisticPPONormalizer",
    "return_normalizer": "bonuses.normalizers:ReturnNormaliser",
    "z_score_normalizer": "bonuses.normalizers:Standardiser",
    "counts": "bonuses.counts:Counts",
    "episodic_counts": "bonuses.counts:EpisodicCounts",
    "cts": "bonuses.cts:CTS",
    "disagreement": "bonuses.dynamics:Disagreement",
    "icm": "bonuses.dynamics:ICM",
    "ride_impact": "bonuses.dynamics:RIDEImpact",
    "e3b": "bonuses.e3b:Elliptical",
    "encoded_novelty": "bonuses.encoded_novelty:EncodedNovelty",
    "inverse_dynamics": "bonuses.encoders:InverseDynamics",
    "random_encoder": "bonuses.encoders:RandomEncoder",
    "etd": "bonuses.etd:ETD",
    "optimizer": "bonuses.model_training:OptimizerConfig",
    "ngu": "bonuses.ngu:NeverGiveUp",
    "pixel_cnn": "bonuses.pixel_cnn:PixelCNN",
    "image_quantizer": "bonuses.quantization:ImageQuantizer",
    "re3": "bonuses.re3:RE3",
    "novelty_difference": "bonuses.rnd:NoveltyDifference",
    "rnd": "bonuses.rnd:RND",
    "state_hash": "bonuses.state_hash:StateHash",
    "successor_feature_control": "bonuses.successor_features:SuccessorFeatureControl",
    "trajectory_replay": "bonuses.trajectory_replay:TrajectoryReplay",
    "curriculum_agent": "curricula.base:CurriculumAgent",
    "gene": "curricula.gene:GENE",
    "task_curriculum": "curricula.task_curriculum:TaskCurriculum",
    "teacher": "curricula.teacher:TeacherConfig",
    "backward_algorithm": "go_explore.backward_algorithm:BackwardAlgorithm",
    "cell_selector": "go_explore.cell_selection:CellSelector",
    "cells": "go_explore.cells:CellConfig",
    "search": "go_explore.search:SearchConfig",
    "temporal_embedding": "goals.embedding:TemporalEmbedding",
    "goal_space": "goals.goal_space:GoalSpace",
    "mega": "goals.samplers:MEGA",
    "novelty_queue": "goals.samplers:NoveltyQueue",
    "skew_fit": "goals.samplers:SkewFit",
    "subgoal_archive": "goals.subgoal_archive:SubgoalArchive",
    "acer": "learners.acer:ACER",
    "c51": "learners.c51:Atoms",
    "dqn": "learners.dqn:DQN",
    "bootstrap": "learners.exploration_strategies:Bootstrap",
    "epsilon_greedy": "learners.exploration_strategies:ExplorationStrategy",
    "stream_switching": "learners.exploration_strategies:StreamSwitching",
    "opiq": "learners.opiq:OPIQ",
    "tabular_opiq": "learners.opiq:TabularOPIQ",
    "policy_family": "learners.policy_family:PolicyFamily",
    "ppo": "learners.ppo:PPO",
    "ddpg": "learners.q_actor_critic:DDPG",
    "sac": "learners.q_actor_critic:SAC",
    "categorical_sac": "learners.categorical_sac:CategoricalSAC",
    "td3": "learners.q_actor_critic:TD3",
    "r2d2": "learners.r2d2:R2D2",
    "self_imitation_ppo": "learners.self_imitation:SelfImitationPPO",
    "noisy_nets": "learners.weight_noise:NoisyNets",
    "parameter_noise": "learners.weight_noise:ParameterNoise",
    "go_explore": "go_explore.method:GoExplore",
    "method_schedule": "methods.schedule:MethodSchedule",
    "stage": "methods.schedule:Stage",
    "cell_uniform_sampler": "replay.cell_uniform:CellUniformSampler",
    "her": "replay.her:HER",
    "prioritized_sampler": "replay.prioritized:Priorities",
    "uniform_sampler": "replay.sampler:UniformSampler",
    "top_return_sampler": "replay.top_return:TopReturnSampler",
    "exact_counts": "reproductions.oracles:ExactCounts",
    "shortest_path_oracle": "reproductions.oracles:ShortestPathOracle",
    "epistemic_risk": "tabular.posterior:EpistemicRisk",
    "psrl": "tabular.posterior:PSRL",
    "plateau_criteria": "training.plateau:PlateauCriteria",
    "ucrl2": "tabular.ucrl:UCRL2",
    "ucrl_v": "tabular.ucrl:UCRLV",
    "latent_encoder": "transfer.latent:LatentEncoder",
}
_ID_BY_PATH = {f"outrider.{path}": name for name, path in COMPONENT_PATHS.items()}


def get_component_id(component_class: type) -> str | None:
    """Return None for a class that is not built in."""
    return _ID_BY_PATH.get(f"{component_class.__module__}:{component_class.__qualname__}")


def get_component_class(component_id: str) -> Any:
    if component_id not in COMPONENT_PATHS:
        raise make_unknown_name_error("component type", component_id, COMPONENT_PATHS)
    return pkgutil.resolve_name(f"outrider.{COMPONENT_PATHS[component_id]}")
