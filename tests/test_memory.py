"""Recurrent policies: the linear recurrence, the input history, and the evidence for them."""

import gymnasium
import jax
import numpy as np
import pytest
import support
from gymnasium import spaces

import outrider
from outrider.config.run_config import RunConfig
from outrider.config.runtime_arguments import RuntimeArguments
from outrider.core.types import Action, Rollout, StepResult, TimeStep
from outrider.envs.analysis.hidden_state import TerminationHistory
from outrider.evaluation.policy import Policy
from outrider.methods.schedule import MethodSchedule, Stage
from outrider.networks.memory import GatedLinearMemory, InputHistory
from outrider.networks.policy_model import NetworkConfig, NetworkPolicyModel
from outrider.parts import PPO, OnPolicy
from outrider.runner.context import create_context

MEMORY_SETTINGS = {"recurrent_layer": "linear", "use_previous_action": True}


class HiddenArmBandit(gymnasium.Env):
    """One of 2 arms pays 1 for an episode of 8 steps. Only the rewards show which."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.arm, self.step_count = self.np_random.integers(2), 0
        return 0, {}

    def step(self, action):
        self.step_count += 1
        return 0, float(action == self.arm), self.step_count == 8, False, {}


class FeedbackBandit(HiddenArmBandit):
    """Each observation is the previous reward."""

    observation_space = spaces.Discrete(2)

    def step(self, action):
        _, reward, *rest = super().step(action)
        return int(reward), reward, *rest


class RecallEnv(gymnasium.Env):
    """Pays 1 at each of 100 steps for the action that equals the first observation."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.step_count = self.np_random.integers(2), 0
        return self.cue, {}

    def step(self, action):
        self.step_count += 1
        return 2, float(action == self.cue), self.step_count == 100, False, {}


class CountingEnv(gymnasium.Env):
    """Shows 1 of 6 symbols, and pays 1 for its count so far modulo 16. Other actions cost 1."""

    observation_space, action_space = spaces.Discrete(6), spaces.Discrete(16)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.symbols = [self.np_random.integers(6)]
        return self.symbols[-1], {}

    def step(self, action):
        is_correct = action == self.symbols.count(self.symbols[-1]) % 16
        self.symbols.append(self.np_random.integers(6))
        return self.symbols[-1], 2.0 * is_correct - 1, len(self.symbols) > 60, False, {}


class TMaze(gymnasium.Env):
    """Shows a cue at step 2 of 12. The last action is rewarded if it equals the cue."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.step_count = int(self.np_random.integers(2)), 0
        return 2, {}

    def step(self, action):
        self.step_count += 1
        is_last = self.step_count == 12
        observation = {2: self.cue, 11: 3}.get(self.step_count, 2)
        return observation, float(is_last and action == self.cue), is_last, False, {}


def make_position_only_cart_pole():
    space = spaces.Box(-np.inf, np.inf, (2,))
    env = gymnasium.make("CartPole-v1")
    return gymnasium.wrappers.TransformObservation(env, lambda state: state[::2], space)


def make_policy_model(action_space, previous_action_size):
    config = NetworkConfig(
        (8,),
        is_recurrent=True,
        previous_action_size=previous_action_size,
        recurrent_layer="linear",
        use_previous_reward=True,
        history_length=2,
        use_episode_maximum=True,
    )
    spec, observations = support.make_spec(actions=action_space), {"observation": np.arange(16)}
    return NetworkPolicyModel.build(spec, config, observations, np.random.default_rng(0))


def test_gradient_reaches_200_steps_back_but_not_previous_episode():
    memory = GatedLinearMemory(16, np.random.default_rng(0))
    inputs = np.random.default_rng(1).normal(0, 0.3, (256, 1, 16)).astype(np.float32)
    is_first = np.arange(256)[:, None] == 55

    def sum_last_state(inputs):
        return memory(np.ones((1, 16), np.float32), inputs, is_first)[1][-1].sum()

    gradient_norms = np.linalg.norm(jax.jit(jax.grad(sum_last_state))(inputs), axis=(1, 2))
    assert not gradient_norms[:55].any()
    assert gradient_norms[55] > 0.1 * gradient_norms[-1]


def test_input_history_holds_recent_first_and_maximum_inputs():
    history = InputHistory(input_size=1, length=2, has_maximum=True)
    state = np.zeros((1, history.size), np.float32)
    for step, value in enumerate([1, 5, 2, 3]):
        state = history.add_input(state, np.float32([[value]]), np.array([step == 0]))
    assert state.tolist() == [[3, 2, 1, 5]]
    assert history.compute_features(state, np.float32([[4]])).tolist() == [[3, 2, 1, 3 * (5 - 4)]]
    assert history.compute_features(state, np.float32([[6]])).tolist() == [[3, 2, 1, 0]]


def test_training_sequence_matches_single_steps():
    action_space = spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Box(-1, 1, (1,))])
    model, rng = make_policy_model(action_space, 6), np.random.default_rng(0)
    timesteps = TimeStep(
        {"observation": rng.integers(16, size=(6, 2))},
        np.float32(rng.normal(size=(6, 2))),
        np.arange(12).reshape(6, 2) % 7 == 0,
    )
    actions = Action(rng.integers(2, size=(6, 2, 2)), np.float32(rng.normal(size=(6, 2, 1))))

    def step(carry, inputs):
        embedding, hidden = model.embed(carry, inputs[0])
        return model.make_carry(hidden, inputs[1]), (carry, embedding)

    initial_carry = np.ones((2, model.carry_size), np.float32)
    model = jax.device_put(model)
    _, (carries, expected) = jax.lax.scan(step, initial_carry, (timesteps, actions))
    embeddings, _ = jax.jit(lambda: model.embed_sequence(carries, timesteps))()
    assert np.ptp(expected, axis=0).any()
    np.testing.assert_allclose(embeddings, expected, atol=1e-5)


def test_policy_that_reads_reward_requires_it():
    policy = Policy(make_policy_model(spaces.Discrete(2), 2), greedy=True)
    policy(0)  # the first step has no reward
    with pytest.raises(outrider.OutriderError, match="previous reward"):
        policy(0)
    with pytest.raises(outrider.OutriderError, match="previous reward"):
        policy.step(policy.start([0]), np.zeros(1, int))


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (RecallEnv, True),
        (CountingEnv, True),
        (make_position_only_cart_pole, True),
        ("CartPole-v1", False),
        ("Pendulum-v1", False),
        ("CliffWalkingSlippery-v1", False),
    ],
)
def test_auto_starts_with_memory_only_if_probe_shows_hidden_state(env, expected):
    context = create_context(RunConfig("task"), RuntimeArguments(env), {})
    assert context.state.reason.startswith("recurrent PPO") == expected


@pytest.mark.parametrize(("env", "expected_index"), [("CartPole-v1", 1), ("Pendulum-v1", -1)])
def test_dense_task_falls_back_to_memory_sooner_if_episodes_terminate(env, expected_index):
    context = create_context(RunConfig("task"), RuntimeArguments(env), {})
    assert context.schedule.stages[expected_index].method.learner.recurrent


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (CountingEnv, [(True, False), (False, True)]),
        (HiddenArmBandit, [(True, False), (False, True)]),
        (FeedbackBandit, [(False, False), (True, False)]),
    ],
)
def test_memory_stages_read_history_or_reward(env, expected):
    context = create_context(RunConfig("task"), RuntimeArguments(env), {})
    learners = [stage.method.learner for stage in context.schedule.stages[:2]]
    assert [(x.history_length > 0, x.use_previous_reward) for x in learners] == expected


def test_survival_reward_is_dense_although_short_episodes_end_without_it():
    def make_env():
        env = gymnasium.make("CartPole-v1", sutton_barto_reward=True)
        env.unwrapped.theta_threshold_radians = 0.04  # random episodes last under 10 steps
        return gymnasium.wrappers.TransformReward(env, lambda reward: reward + 1)

    context = create_context(RunConfig("task"), RuntimeArguments(make_env), {})
    assert (context.probe_rollout.outcome.reward > 0).mean() < 0.9
    assert context.backend.metadata.task_properties.has_dense_reward


@pytest.mark.parametrize(
    ("transitions", "expected"),
    [
        ([(7, 0, 7, 0), (7, 0, 7, 1)] * 32, True),
        ([(7, 0, 7, 0), (8, 0, 7, 1)] * 32, False),
        ([(7, 0, 7, 0), (7, 1, 7, 1)] * 32, False),
        ([(7, 0, 7, 0), (7, 0, 8, 1)] * 32, False),
        ([(7, 0, 7, 0), (7, 0, 7, 1)] * 31, False),  # too few terminations
        ([(7, 0, 7, 0)] * 60 + [(7, 0, 7, 1)] * 240, False),  # most failures are no longer recent
    ],
)
def test_terminations_show_hidden_state_if_rewards_are_ambiguous(transitions, expected):
    observation, action, next_observation, reward = np.array(transitions).T[:, None]
    history, flags = TerminationHistory(), np.ones(reward.shape, bool)
    timestep = TimeStep({"observation": observation}, reward, flags)
    for terminated in (flags, ~flags):
        outcome = StepResult({"observation": next_observation}, reward, terminated, flags, flags)
        actions = Action(action[..., None], np.zeros((*action.shape, 0)))
        history.add_rollout(Rollout(timestep, actions, None, outcome))
    assert history.has_ambiguous_rewards() == expected


@pytest.mark.slow
def test_hidden_state_starts_the_waiting_stage_also_after_resuming(tmp_path):
    small_ppo = OnPolicy(PPO(depth=1, epochs=1), num_envs=16, rollout_size=512)
    memory_ppo = OnPolicy(PPO(depth=1, use_episode_maximum=True), num_envs=16, rollout_size=512)
    stages = Stage(small_ppo, "first"), Stage(small_ppo, "second")
    method = MethodSchedule((*stages, Stage(memory_ppo, "memory", requires_hidden_state=True)))
    arguments = {"method": method, "target_success": 0.9, "progress": False}
    uninterrupted = outrider.solve(TMaze, steps=60_000, **arguments)
    assert uninterrupted.solved
    assert next(note for note in uninterrupted.notes if "Switching" in note).endswith("memory.")
    interrupted = outrider.solve(TMaze, steps=3000, out=tmp_path / "run", **arguments)
    assert any(note.startswith("Hidden state") for note in interrupted.notes)
    resumed = outrider.resume(tmp_path / "run", env=TMaze, steps=60_000, progress=False)
    assert (resumed.steps, resumed.evaluation) == (uninterrupted.steps, uninterrupted.evaluation)


@pytest.mark.slow
def test_auto_recalls_cue_for_100_steps():
    run = outrider.solve(RecallEnv, target_return=95, steps=60_000, progress=False)
    assert run.solved
    assert np.mean([support.run_episode(RecallEnv(), run.policy, seed) for seed in range(8)]) > 90


@pytest.mark.slow
def test_previous_reward_identifies_hidden_arm(tmp_path):
    settings = {**MEMORY_SETTINGS, "use_previous_reward": True}
    run = support.solve(HiddenArmBandit, "ppo+recurrent", 30_000, settings, target_return=7)
    run.policy.save(tmp_path / "policy")
    policy = outrider.load(tmp_path / "policy")
    returns = [support.run_episode(HiddenArmBandit(), policy, seed) for seed in range(20)]
    assert np.mean(returns) > 6.5  # 4 without the reward
