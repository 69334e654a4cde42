"""Selection of the text fields that a run reads, from the probe rollout."""

from dataclasses import replace

import numpy as np

from outrider.core.spaces import ArraySpec
from outrider.core.text import MAX_WORD_COUNT
from outrider.core.types import Observation, Rollout
from outrider.envs.analysis.probe import ProbeResult

_MIN_WORD_COUNT = 8
_WORD_COUNT_FACTOR = 2  # the probe may miss the longest texts


def select_text_fields(probe_result: ProbeResult, should_keep_texts: bool) -> ProbeResult:
    """Shorten each text field in `spec.observations`, and then keep, move or remove it.

    A constant field is removed. A field that changes within episodes and repeats its values is part
    of the state, as is any field of an observation without numeric arrays. The others move to
    `spec.texts` if `should_keep_texts`, and are otherwise removed.
    """
    spec, rollout = probe_result.reader.spec, probe_result.probe_rollout
    observations = [field for field in spec.observations if field.kind != "text"]
    is_text_only, texts = not observations, []
    for field in spec.observations[len(observations) :]:
        tokens = _get_tokens(field, rollout)
        max_word_count = int((tokens > 0).sum(-1).max())
        word_count = np.clip(_WORD_COUNT_FACTOR * max_word_count, _MIN_WORD_COUNT, MAX_WORD_COUNT)
        field = replace(field, shape=(int(word_count),))
        if is_text_only or _is_state(tokens):
            observations.append(field)
        elif should_keep_texts and (tokens != tokens[0, 0]).any():
            texts.append(field)
    new_spec = replace(spec, observations=tuple(observations), texts=tuple(texts))

    def convert_observation(observation: Observation) -> Observation:
        return {
            field.name: observation[field.name][..., : field.size].copy()
            if field.kind == "text"
            else observation[field.name]
            for field in new_spec.fields
        }

    percept = rollout.percept._replace(observation=convert_observation(rollout.percept.observation))
    outcome = rollout.outcome._replace(observation=convert_observation(rollout.outcome.observation))
    return replace(
        probe_result,
        reader=replace(probe_result.reader, spec=new_spec),
        probe_rollout=rollout._replace(percept=percept, outcome=outcome),
    )


def has_instructions(probe_result: ProbeResult) -> bool:
    """Return whether a text probably determines each episode's task.

    It must be constant within episodes and vary between them. If only 1 word varies and the probe
    found no reward, the text often only describes the single possible goal.
    """
    rollout = probe_result.probe_rollout
    min_varying_word_count = 1 if probe_result.has_positive_reward else 2
    for field in probe_result.reader.spec.texts:
        tokens, next_tokens = _get_tokens(field, rollout)
        varying_word_count = (tokens != tokens[0]).any(0).sum()
        if (tokens == next_tokens).all() and varying_word_count >= min_varying_word_count:
            return True
    return False


def _get_tokens(field: ArraySpec, rollout: Rollout) -> np.ndarray:
    """Return the tokens before and after each step, [2, steps, words]."""
    records = rollout.percept, rollout.outcome
    return np.stack([record.observation[field.name][:, 0] for record in records])


def _is_state(tokens: np.ndarray) -> bool:
    """Return whether a text changes within episodes, and over 50% of the new texts are repeats."""
    new_texts = tokens[1, (tokens[0] != tokens[1]).any(-1)]
    return 2 * len({text.tobytes() for text in new_texts}) < len(new_texts)
