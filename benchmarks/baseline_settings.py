"""The baseline libraries' hyperparameters, and where each set comes from.

RL Zoo's values are from `hyperparams/` of https://github.com/DLR-RM/rl-baselines3-zoo: `ppo.yml`
and `tqc.yml` at commit 208b6fd, `ppo_lstm.yml` at c94924e and `sac.yml` at 00128b5. Its entries are
for earlier versions of the same tasks.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

# "tuned": RL Zoo's entry for this task. "borrowed": its entry for a similar task. "default": the
# library's defaults, or RL Zoo's for a whole suite. "untuned": common values that we selected.
type Tuning = Literal["tuned", "borrowed", "default", "untuned"]
type Baselines = dict[str, BaselineConfig]  # keyed by solver name, expected fastest first


@dataclass(frozen=True)
class LinearDecay:
    """RL Zoo's `lin_` schedule. Runs have no step limit here, so it stops at 0.1 * `initial`."""

    initial: float
    step_count: int


@dataclass(frozen=True)
class BaselineConfig:
    algorithm: str  # the class name
    tuning: Tuning
    num_envs: int = 1
    settings: dict[str, Any] = field(default_factory=dict)  # arguments of the class
    policy_settings: dict[str, Any] = field(default_factory=dict)  # its `policy_kwargs`
    zoo_entry: str = ""
    library: Literal["sb3", "sbx", "rejax"] = "sb3"  # "sb3" includes sb3-contrib
    should_normalize: bool = False  # observations and rewards
    should_use_her: bool = False  # with 4 future goals
    rnd_weight: float = 0.0  # of RLeXplore's bonus
    # If True, as in RLeXplore's own example. If False, the bonus is added to the rewards.
    should_add_bonus_to_advantages: bool = False

    def with_settings(self, **settings: Any) -> BaselineConfig:
        return replace(self, settings=self.settings | settings)


def _make_pair(name: str, config: BaselineConfig) -> Baselines:
    """Return `config` for both SBX and SB3."""
    return {f"sbx-{name}": replace(config, library="sbx"), f"sb3-{name}": config}


def _make_rnd(ppo: BaselineConfig, weight: float, **fields: Any) -> Baselines:
    return {"rlexplore-rnd": replace(ppo, rnd_weight=weight, **fields)}


def _make_borrowed(baselines: Baselines) -> Baselines:
    """Return `baselines` for a task other than the one that they were tuned for."""
    return {
        name: replace(config, tuning="borrowed") if config.tuning == "tuned" else config
        for name, config in baselines.items()
    }


# Dense control

# RL Zoo tuned for return per step, mostly on 1 environment. This takes more steps per second.
_PARALLEL_CONTROL_PPO = BaselineConfig(
    "PPO", "untuned", 8, {"n_steps": 256, "batch_size": 128}, library="sbx", should_normalize=True
)
_MUJOCO_SAC = BaselineConfig("SAC", "default", settings={"learning_starts": 10_000})
_MUJOCO_TQC = replace(_MUJOCO_SAC, algorithm="TQC")
_WIDE_RELU = {
    "log_std_init": -2,
    "ortho_init": False,
    "activation_fn": "relu",
    "net_arch": [256, 256],
}
_PPO_SETTING_NAMES = (
    *("n_steps", "batch_size", "n_epochs", "gamma", "gae_lambda", "learning_rate"),
    *("clip_range", "ent_coef", "vf_coef", "max_grad_norm"),
)


def _make_control(
    ppo: BaselineConfig, sac: BaselineConfig = _MUJOCO_SAC, tqc: BaselineConfig = _MUJOCO_TQC
) -> Baselines:
    return {
        "sbx-ppo-parallel": _PARALLEL_CONTROL_PPO,
        **_make_pair("ppo", ppo),
        **_make_pair("sac", sac),
        **_make_pair("tqc", tqc),
    }


def _make_tuned(config: BaselineConfig, entry: str, **settings: Any) -> BaselineConfig:
    return replace(config.with_settings(**settings), tuning="tuned", zoo_entry=entry)


def _make_zoo_ppo(entry: str, values: tuple[float, ...], **fields: Any) -> BaselineConfig:
    """Return RL Zoo's MuJoCo `entry`. `values` are in the order of `_PPO_SETTING_NAMES`."""
    settings = dict(zip(_PPO_SETTING_NAMES, values, strict=True))
    return BaselineConfig(
        "PPO", "tuned", settings=settings, zoo_entry=entry, should_normalize=True, **fields
    )


DOUBLE_PENDULUM = _make_control(
    _make_zoo_ppo(
        "InvertedDoublePendulum-v2",
        (128, 512, 10, 0.98, 0.8, 1.55454e-4, 0.4, 1.05057e-6, 0.695929, 0.5),
    )
)
INVERTED_PENDULUM = _make_control(
    _make_zoo_ppo(
        "InvertedPendulum-v2", (32, 64, 5, 0.999, 0.9, 2.22425e-4, 0.4, 1.37976e-7, 0.19816, 0.3)
    )
)
HOPPER = _make_control(
    _make_zoo_ppo(
        "Hopper-v4",
        (512, 32, 5, 0.999, 0.99, 9.80828e-5, 0.2, 2.29519e-3, 0.835671, 0.7),
        policy_settings=_WIDE_RELU,
    ),
    tqc=_make_tuned(_MUJOCO_TQC, "Hopper-v4", top_quantiles_to_drop_per_net=5),
)
HALF_CHEETAH = _make_control(
    _make_zoo_ppo(
        "HalfCheetah-v4",
        (512, 64, 20, 0.98, 0.92, 2.0633e-5, 0.1, 4.01762e-4, 0.58096, 0.8),
        policy_settings=_WIDE_RELU,
    )
)
WALKER = _make_control(
    _make_zoo_ppo(
        "Walker2d-v4", (512, 32, 20, 0.99, 0.95, 5.05041e-5, 0.1, 5.85045e-4, 0.871923, 1)
    )
)
SWIMMER = _make_control(
    _make_zoo_ppo("Swimmer-v4", (1024, 256, 10, 0.9999, 0.98, 6e-4, 0.2, 0, 0.5, 0.5), num_envs=4),
    _make_tuned(_MUJOCO_SAC, "Swimmer-v3", gamma=0.9999),
    _make_tuned(_MUJOCO_TQC, "Swimmer-v4", gamma=0.999),
)
ANT = _make_control(BaselineConfig("PPO", "default", zoo_entry="Ant-v4", should_normalize=True))

# Discrete actions

_PARALLEL_PPO = BaselineConfig(
    "PPO",
    "untuned",
    num_envs=16,
    settings={
        "n_steps": 128,
        "batch_size": 256,
        "n_epochs": 4,
        "learning_rate": 1e-3,
        "ent_coef": 0.01,
    },
)
_SMALL_LSTM = {
    "ortho_init": False,
    "activation_fn": "relu",
    "lstm_hidden_size": 64,
    "net_arch": [64],
}
_PARALLEL = {"sbx-ppo-parallel": replace(_PARALLEL_PPO, library="sbx")}
_PARALLEL_RECURRENT = {
    "sb3-recurrent-ppo-parallel": replace(
        _PARALLEL_PPO, algorithm="RecurrentPPO", policy_settings=_SMALL_LSTM
    )
}
_CART_POLE_SETTINGS = {
    "n_steps": 32,
    "batch_size": 256,
    "n_epochs": 20,
    "gae_lambda": 0.8,
    "gamma": 0.98,
}
_ZOO_RECURRENT_PPO = BaselineConfig(
    "RecurrentPPO",
    "tuned",
    num_envs=8,
    settings={
        **_CART_POLE_SETTINGS,
        "learning_rate": LinearDecay(1e-3, 100_000),
        "clip_range": LinearDecay(0.2, 100_000),
    },
    policy_settings=_SMALL_LSTM,
    zoo_entry="CartPoleNoVel-v1",
    should_normalize=True,
)
_ZOO_MINIGRID_PPO = BaselineConfig(
    "PPO",
    "default",
    num_envs=8,
    settings={"n_steps": 128, "learning_rate": 2.5e-4},
    zoo_entry="MiniGrid-Empty-Random-5x5-v0",
    should_normalize=True,
)
# The default replay buffer of 10**6 flat grids would take several GB.
_DQN = _make_pair("dqn", BaselineConfig("DQN", "untuned", settings={"buffer_size": 10**5}))

POSITION_ONLY_CART_POLE = {"sb3-recurrent-ppo": _ZOO_RECURRENT_PPO, **_PARALLEL_RECURRENT}
MEMORY = _make_borrowed({**_PARALLEL_RECURRENT, "sb3-recurrent-ppo": _ZOO_RECURRENT_PPO})
GRID = {**_PARALLEL, **_make_pair("ppo", _ZOO_MINIGRID_PPO), **_PARALLEL_RECURRENT}
# In MiniGrid-Memory, a feedforward policy can carry the cue in its position along the corridor.
GRID_MEMORY = {**MEMORY, **_PARALLEL}
MASKED = {"sb3-maskable-ppo": replace(_PARALLEL_PPO, algorithm="MaskablePPO"), **_PARALLEL}
DISCRETE = {**_PARALLEL, **_make_pair("ppo", BaselineConfig("PPO", "default")), **_DQN}

# Goals and manipulation

_REACH_SAC = BaselineConfig(
    "SAC",
    "tuned",
    settings={"batch_size": 256, "gamma": 0.95, "learning_rate": 1e-3, "learning_starts": 1000},
    policy_settings={"net_arch": [64, 64]},
    zoo_entry="FetchReach-v1",
    should_normalize=True,
    should_use_her=True,
)
_PUSH_TQC = BaselineConfig(
    "TQC",
    "tuned",
    settings={"batch_size": 2048, "gamma": 0.95, "learning_rate": 1e-3, "tau": 0.05},
    policy_settings={"net_arch": [512, 512, 512]},
    zoo_entry="FetchPush-v1",
    should_use_her=True,
)
FETCH_REACH = {
    **_make_pair("sac-her", _REACH_SAC),
    "sb3-tqc-her": replace(
        _REACH_SAC, algorithm="TQC", policy_settings={"net_arch": [64, 64], "n_critics": 1}
    ),
}
FETCH_OBJECT = _make_borrowed(_make_pair("sac-her", _REACH_SAC)) | _make_pair("tqc-her", _PUSH_TQC)
# HER samples only from finished episodes, and each of the 4 environments takes up to 800 steps.
POINT_MAZE = _make_pair(
    "sac-her",
    replace(
        _REACH_SAC.with_settings(learning_starts=3200),
        tuning="untuned",
        zoo_entry="",
        num_envs=4,
        policy_settings={"net_arch": [128, 128]},
    ),
)
MANIPULATION = {
    **_make_pair("sac", BaselineConfig("SAC", "default")),
    "sbx-ppo-parallel": _PARALLEL_CONTROL_PPO,
}

# The other tasks of `time_to_solve.py`

_MOUNTAIN_CAR_PPO = BaselineConfig(
    "PPO", "untuned", 16, {"n_steps": 16, "gae_lambda": 0.98, "n_epochs": 4}, should_normalize=True
)
_REJAX_PPO = BaselineConfig(  # rejax's published configuration for CartPole and Acrobot
    "PPO",
    "default",
    num_envs=5,
    settings={
        "agent_kwargs": {"activation": "tanh"},
        "num_steps": 100,
        "num_epochs": 5,
        "num_minibatches": 5,
        "learning_rate": 7.5e-4,
        "max_grad_norm": 0.5,
    },
    library="rejax",
)
SPARSE_GRID = _make_pair("ppo", _PARALLEL_PPO) | _make_rnd(_PARALLEL_PPO, 0.001)
DEEP_SEA = SPARSE_GRID | _make_rnd(_PARALLEL_PPO, 0.05, should_add_bonus_to_advantages=True)
MOUNTAIN_CAR = _make_pair("ppo", _MOUNTAIN_CAR_PPO) | _make_rnd(_MOUNTAIN_CAR_PPO, 0.05)
CART_POLE = _make_pair(
    "ppo", BaselineConfig("PPO", "untuned", 8, {**_CART_POLE_SETTINGS, "learning_rate": 1e-3})
)
PENDULUM = _make_pair("sac", BaselineConfig("SAC", "untuned", settings={"learning_rate": 1e-3}))
COMPILED_CART_POLE = {"rejax-ppo": _REJAX_PPO}
COMPILED_ACROBOT = {"rejax-ppo": _REJAX_PPO.with_settings(normalize_observations=True)}
