"""HyPE's search, which alternates exploration rounds, hypothesis tests and skill learning."""

from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from outrider.core.deadline import DeadlineExceeded
from outrider.core.validation import NonNegativeFloat, NonNegativeInt, PositiveInt
from outrider.monitoring.metrics_logger import MetricsRecord
from outrider.runner.standalone import StandaloneRun, StandaloneTrainable
from outrider.skills.hypotheses import (
    ContactHypothesis,
    HypothesisTestConfig,
    ObjectTransitions,
    find_action_effects,
    find_contact_hypothesis,
)
from outrider.skills.object_env import ObjectFunction, ObjectPolicy, ObjectVectorEnv
from outrider.skills.skill_chain import Skill, SkillChain, group_skills, select_skill_actions
from outrider.storage.checkpoint import CheckpointReader


class HyPEConfig(HypothesisTestConfig):
    """Settings of `hype`, in addition to those of `HypothesisTestConfig`.

    Attributes:
        steps: Environment steps, not counting the probe's, after which no further exploration round
            or skill search starts.
        num_envs: Number of parallel environments, which is also the population size.
        steps_per_round: Steps per environment in one exploration round or generation.
        skill_repeat_steps: Steps between skill changes in an exploration round.
        patience: Consecutive exploration rounds without a new link after which the search stops.
        generations: Generations of the cross-entropy method per skill.
        perturbation_std: Standard deviation of a generation's weight perturbations.
        effects: Number of a link's most frequent effects that each get a dedicated skill.
        seed: Random seed.
    """

    steps: PositiveInt = 100_000
    num_envs: PositiveInt = 16
    steps_per_round: PositiveInt = 125
    skill_repeat_steps: PositiveInt = 20
    patience: PositiveInt = 4
    generations: NonNegativeInt = 2
    perturbation_std: NonNegativeFloat = 0.3
    effects: NonNegativeInt = 3
    seed: NonNegativeInt = 0


class HyPESearch(StandaloneTrainable[SkillChain]):
    """An iteration is one exploration round, or the search for one skill."""

    def __init__(
        self,
        run: StandaloneRun,
        envs: ObjectVectorEnv,
        config: HyPEConfig,
        objects: ObjectFunction | None,
    ) -> None:
        super().__init__(run)
        self._envs, self._config, self._object_function = envs, config, objects
        self._rng = np.random.default_rng(config.seed)
        self._transitions: ObjectTransitions | None = None  # of all exploration rounds
        self._hypotheses: list[ContactHypothesis] = []  # those accepted, at most one per pair
        self._skills: list[Skill] = []
        self._pending_effects: list[np.ndarray] = []  # of the last hypothesis, to learn skills for
        self._rounds_without_link = 0

    @property
    def max_steps(self) -> int:
        return self._run.setup_steps + self._config.steps

    def get_stop_reason(self) -> str | None:
        if self._pending_effects:
            return None
        if not self._get_uncontrolled_objects():
            return "complete"
        return "plateau" if self._rounds_without_link >= self._config.patience else None

    def run_iteration(self) -> int:
        envs, rng_state = self._envs, self._rng.bit_generator.state
        step_count, episode_count = envs.step_count, envs.episode_count
        try:
            if self._pending_effects:
                self._learn_skill()
            else:
                self._run_exploration()
        except DeadlineExceeded:  # other state changes only after the last environment step
            self._rng.bit_generator.state, envs.episode_count = rng_state, episode_count
            raise
        return envs.step_count - step_count

    def get_metrics(self) -> MetricsRecord:
        return {"links": len(group_skills(self._skills)), "skills": len(self._skills)}

    def get_training_state(self) -> tuple[Any, dict[str, Any]]:
        arrays = {
            "transitions": self._transitions,
            "hypotheses": self._hypotheses,
            "pending_effects": np.array(self._pending_effects),
            "skills": [{"motion": x.motion, "weights": x.weights} for x in self._skills],
        }
        skills = [
            {
                "object_index": skill.object_index,
                "action": skill.action,
                "cause_index": skill.hypothesis.cause_index if skill.hypothesis else None,
                "mean_return": skill.mean_return,
            }
            for skill in self._skills
        ]
        header = {
            "rng": self._rng.bit_generator.state,
            "episode_count": self._envs.episode_count,
            "rounds_without_link": self._rounds_without_link,
            "hypothesis_count": len(self._hypotheses),
            "skills": skills,
        }
        return arrays, header

    def load_training_state(self, reader: CheckpointReader, header: dict[str, Any]) -> None:
        self._rng.bit_generator.state = header["rng"]
        self._envs.episode_count = header["episode_count"]
        self._rounds_without_link = header["rounds_without_link"]
        self._pending_effects = [*reader.read_arrays("pending_effects")]
        if reader.has_subtree("transitions"):
            names = ObjectTransitions._fields
            self._transitions = ObjectTransitions(*_read_fields(reader, "transitions", names))
        self._hypotheses = [
            ContactHypothesis(*_read_fields(reader, f"hypotheses.{i}", ContactHypothesis._fields))
            for i in range(header["hypothesis_count"])
        ]
        hypothesis_by_pair = {hypothesis[:2]: hypothesis for hypothesis in self._hypotheses}
        for index, values in enumerate(header["skills"]):
            motion = reader.read_arrays(f"skills.{index}.motion")
            skill = Skill(values["object_index"], motion, values["action"])
            if (cause_index := values["cause_index"]) is not None:
                skill = replace(
                    skill,
                    hypothesis=hypothesis_by_pair[cause_index, skill.object_index],
                    subskills=self._get_skills(cause_index),
                    weights=reader.read_arrays(f"skills.{index}.weights"),
                    mean_return=values["mean_return"],
                )
            self._skills.append(skill)

    def make_result(self) -> SkillChain:
        return SkillChain(self._skills, self._envs.spec, self._object_function, self.step_count)

    def _run_exploration(self) -> None:
        """Explore for a round, and test all hypotheses on all data."""
        config, policy = self._config, self._make_exploration_policy()
        transitions = self._envs.collect_transitions(policy, config.steps_per_round)[0]
        if self._transitions:
            columns = zip(self._transitions, transitions, strict=True)
            transitions = ObjectTransitions(*map(np.concatenate, columns))
        self._transitions = transitions
        self._rounds_without_link += 1
        # Test action effects only before the first link: skills make actions depend on the state.
        for object_index in () if self._skills else self._get_uncontrolled_objects():
            for action, motion in find_action_effects(transitions, object_index, config).items():
                self._add_skill(Skill(object_index, motion, action))
        pairs = set(product(group_skills(self._skills), self._get_uncontrolled_objects()))
        pairs -= {hypothesis[:2] for hypothesis in self._hypotheses}
        hypotheses = [find_contact_hypothesis(transitions, *pair, config) for pair in sorted(pairs)]
        if hypothesis := min(filter(None, hypotheses), key=lambda x: x.p_value, default=None):
            self._hypotheses.append(hypothesis)
            effects = hypothesis.effects
            self._pending_effects = [0 * effects[0], *effects[: config.effects]]

    def _learn_skill(self) -> None:
        """Learn a skill for the next pending effect, and keep it if it causes that effect.

        The threshold is 3 Poisson standard deviations above the rate in the exploration rounds.
        """
        assert self._transitions
        hypothesis, effect = self._hypotheses[-1], self._pending_effects[0]
        subskills = self._get_skills(hypothesis.cause_index)
        motions = np.array([skill.motion for skill in subskills])
        # Initialize the weights to move the cause toward the object.
        approach_weights = motions.T / (np.abs(motions).max() or 1)
        weights = np.vstack([approach_weights, 0 * approach_weights, np.zeros(len(subskills))])
        motion = effect * hypothesis.median_speed / 2
        skill = Skill(hypothesis.object_index, motion, 0, hypothesis, subskills, weights)
        skill = self._optimize_skill(skill, effect)
        transitions, _, returns = self._envs.collect_transitions(
            skill, self._config.steps_per_round
        )
        del self._pending_effects[0]
        baseline_rate = _detect_effect(hypothesis, effect, self._transitions).mean()
        expected_count = baseline_rate * len(transitions.action)
        effect_count = _detect_effect(hypothesis, effect, transitions).sum()
        if effect_count > expected_count + 3 * max(expected_count, 1) ** 0.5:
            self._add_skill(replace(skill, mean_return=float(returns.mean())))

    def _optimize_skill(self, skill: Skill, effect: np.ndarray) -> Skill:
        """Optimize `skill.weights` with the cross-entropy method, where the paper uses CMA-ES.

        Every 4th environment runs the unperturbed weights as a baseline.
        """
        assert skill.hypothesis
        hypothesis, num_envs = skill.hypothesis, self._config.num_envs
        for _ in range(self._config.generations):
            perturbations = self._rng.standard_normal((num_envs, *skill.weights.shape))
            perturbations *= self._config.perturbation_std
            perturbations[::4] = 0
            population = replace(skill, weights=skill.weights + perturbations)
            transitions, env_indices, _ = self._envs.collect_transitions(
                population, self._config.steps_per_round
            )
            scores = np.bincount(
                env_indices, _detect_effect(hypothesis, effect, transitions), num_envs
            )
            if (is_elite := scores > scores[::4].max()).any():
                skill = replace(skill, weights=population.weights[is_elite].mean(0))
        return skill

    def _make_exploration_policy(self) -> ObjectPolicy:
        """Return a policy over random skills of the last controlled object, or random actions."""
        skills = self._get_skills(self._skills[-1].object_index) if self._skills else ()
        num_envs, action_count = self._config.num_envs, self._envs.spec.action_count
        if not skills or skills[0].hypothesis is None:
            return lambda positions, velocities: self._rng.integers(action_count, size=num_envs)
        skill_indices = self._rng.integers(
            len(skills), size=(self._config.steps_per_round, num_envs)
        )
        schedule = iter(skill_indices.repeat(self._config.skill_repeat_steps, 0))
        return lambda *state: select_skill_actions(skills, next(schedule), *state)

    def _add_skill(self, skill: Skill) -> None:
        self._skills.append(skill)
        self._rounds_without_link = 0

    def _get_skills(self, object_index: int) -> tuple[Skill, ...]:
        return group_skills(self._skills)[object_index]

    def _get_uncontrolled_objects(self) -> list[int]:
        controlled_objects = group_skills(self._skills)
        return [i for i in range(len(self._envs.object_names)) if i not in controlled_objects]


def _read_fields(reader: CheckpointReader, name: str, field_names: tuple[str, ...]) -> list[Any]:
    """Scalars are returned as Python numbers, which do not promote float32 arrays."""
    arrays = (reader.read_arrays(f"{name}.{field_name}") for field_name in field_names)
    return [array if array.ndim else array.item() for array in arrays]


def _detect_effect(
    hypothesis: ContactHypothesis, effect: np.ndarray, transitions: ObjectTransitions
) -> np.ndarray:
    changes = hypothesis.compute_velocity_changes(transitions)
    return np.asarray((changes == effect).all(-1) if effect.any() else changes.any(-1))
