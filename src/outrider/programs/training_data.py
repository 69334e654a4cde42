"""Generation and pruning of random training programs."""

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np

from outrider.core.errors import OutriderError
from outrider.programs.language import MemoizingInterpreter, ProgramState

_MAX_CONSECUTIVE_FAILURES = 200  # input samples that no generated program changes


class TrainingProgram(NamedTuple):
    program: list[int]
    states: list[ProgramState]  # the execution trace, from the inputs to the outputs

    @classmethod
    def from_execution(
        cls, interpreter: MemoizingInterpreter, program: list[int], initial_state: ProgramState
    ) -> TrainingProgram:
        states = [initial_state]
        for operation in program:
            states.append(interpreter.apply_operation(operation, states[-1]) or ())
        return cls(program, states)


def generate_programs(
    interpreter: MemoizingInterpreter, max_length: int, example_count: int, rng: np.random.Generator
) -> Iterator[TrainingProgram]:
    """Yield random programs indefinitely.

    Each has at most `max_length` statements, and outputs that differ from its inputs.
    """
    language, failure_count = interpreter.language, 0
    while failure_count < _MAX_CONSECUTIVE_FAILURES:
        program: list[int] = []
        states = [
            tuple(interpreter.intern_value(language.sample(rng)) for _ in range(example_count))
        ]
        # Take the maximum of 2 sampled lengths, because only long programs need search.
        for _ in range(rng.integers(max_length, size=2).max() + 1):
            for operation in rng.permutation(len(language.operations)).tolist():
                if state := interpreter.apply_operation(operation, states[-1]):
                    program, states = [*program, operation], [*states, state]
                    break
        failure_count = failure_count + 1 if states[0] == states[-1] else 0
        if not failure_count:
            yield TrainingProgram(program, states)
    raise OutriderError("No operation of the language changes all the inputs that sample draws.")


def prune_program(
    interpreter: MemoizingInterpreter, training_program: TrainingProgram
) -> TrainingProgram:
    """Shorten a program without changing its outputs on its examples.

    Recursively deletes a contiguous range of statements, or replaces one with a single statement.
    """
    program, states = training_program

    def produces_state(statements: list[int], start: ProgramState, end: ProgramState) -> bool:
        return all(
            interpreter.run_program(statements, input_id) == output_id
            for input_id, output_id in zip(start, end, strict=True)
        )

    def prune_further(statements: list[int]) -> TrainingProgram:
        shorter_program = TrainingProgram.from_execution(interpreter, statements, states[0])
        return prune_program(interpreter, shorter_program)

    for first_index, last_index in combinations(range(len(states)), 2):
        if produces_state(program[last_index:], states[first_index], states[-1]):
            return prune_further(program[:first_index] + program[last_index:])
    for first_index in range(len(program) - 1):
        index_by_value = {
            state[0]: last_index
            for last_index, state in enumerate(states)
            if last_index > first_index + 1
        }
        for operation in range(len(interpreter.language.operations)):
            end = index_by_value.get(interpreter.run_program((operation,), states[first_index][0]))  # type: ignore[arg-type]
            if end and produces_state([operation], states[first_index], states[end]):
                return prune_further([*program[:first_index], operation, *program[end:]])
    return training_program
