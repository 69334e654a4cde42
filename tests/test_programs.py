import numpy as np
import pytest

from outrider import OutriderError
from outrider.programs import KAREL, LISTS, Language, Synthesiser, World, train
from outrider.programs.language import MemoizingInterpreter
from outrider.programs.training_data import TrainingProgram, prune_program
from outrider.programs.tree_search import Node, SearchTree, run_beam_search, run_count_search

COUNTER_LANGUAGE = Language(
    {"idle": lambda x: x, "up": lambda x: x + 1}, lambda rng: int(rng.integers(9))
)


def test_built_in_languages_compute_expected_outputs():
    program = ["keep negative", "double", "sort", "reverse"]
    assert LISTS.run(program, [1, -7, -14, 12, 8, 18, -11]) == (-14, -22, -28)
    assert LISTS.run(["square", "sort"], [16]) is None
    start = World(0, 0, 0, walls=frozenset({(3, 0)}))
    end = KAREL.run(["while front is clear: put marker, move", "turn left", "move"], start)
    assert end == World(2, 1, 1, frozenset({(0, 0), (1, 0)}), start.walls)
    assert KAREL.run(["turn right", "move"], start) is None


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (["reverse", "add 1", "sort"], ["add 1", "sort"]),
        (["negate", "add 1", "negate", "double"], ["subtract 1", "double"]),
        (["double", "add 1"], ["double", "add 1"]),
    ],
)
def test_prune_program_returns_expected_program(program, expected):
    interpreter, names = MemoizingInterpreter(LISTS), [*LISTS.operations]
    start = interpreter.intern_value((3, -1, 2)), interpreter.intern_value((0, 5, 4))
    training_program = TrainingProgram.from_execution(
        interpreter, [*map(names.index, program)], start
    )
    assert [
        names[operation] for operation in prune_program(interpreter, training_program).program
    ] == expected


def run_search(search, target, depth):
    interpreter = MemoizingInterpreter(COUNTER_LANGUAGE)
    tree = SearchTree(
        interpreter,
        Node((interpreter.intern_value(0),), (), None),
        (interpreter.intern_value(target),),
        depth,
        99,
    )
    for node in search(tree):
        node.priors = [0.6, 0.4]
    return tree.solution, 99 - tree.remaining_budget


def test_shared_counts_avoid_no_op_statements():
    # At each node, "idle" is expanded, scores 0.6 / 2 for its visited state, and loses to 0.4.
    assert run_search(lambda tree: run_count_search(tree, True), 3, depth=3) == ((1, 1, 1), 6)
    assert run_search(lambda tree: run_count_search(tree, False), 3, depth=3)[1] > 6


@pytest.mark.parametrize(
    "search",
    [run_beam_search, lambda x: run_count_search(x, True), lambda x: run_count_search(x, False)],
)
def test_search_terminates_when_tree_is_exhausted(search):
    assert run_search(search, 4, depth=3) == (None, 2 + 4 + 8)


@pytest.mark.slow
def test_synthesizer_solves_custom_language_after_save_and_load(tmp_path):
    def duplicate_last(x):
        x.append(x[-1])  # mutates its argument
        return x

    operations = {
        "grow": duplicate_last,
        "drop": lambda x: x[1:],
        "swap": lambda x: [x[1], x[0], *x[2:]],
    }
    language = Language(operations, lambda rng: rng.integers(9, size=3).tolist())
    train(language, programs=200, updates=100, length=4).save(tmp_path / "net")
    examples = [([1, 2, 3], [1, 3, 3]), ([7, 5, 6], [7, 6, 6])]
    problems = [examples, [([1], [2])], [([1], [1])]]
    solution, unsolvable_result, identity_result = Synthesiser.load(
        tmp_path / "net", language
    ).solve_all(problems)
    assert all(language.run(solution, x) == y for x, y in examples) and (
        unsolvable_result,
        identity_result,
    ) == (
        None,
        [],
    )
    with pytest.raises(OutriderError, match="trained for the operations"):
        Synthesiser.load(tmp_path / "net", LISTS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Language([abs], np.ones), "dictionary from names"),
        (lambda: LISTS.run(["sortt"], [1]), "Did you mean sort"),
        (lambda: train(Language({"idle": lambda x: x}, lambda rng: 1)), "No operation"),
        (lambda: train(LISTS, program=5), "Did you mean programs"),
    ],
)
def test_program_api_rejects_invalid_arguments(call, message):
    with pytest.raises(OutriderError, match=message):
        call()
