"""Tree searches over programs.

Each search is a generator that yields a node when it needs the node's priors, so that the caller
can evaluate the nodes of many searches in one network call.
"""

import math
from collections import Counter
from collections.abc import Generator, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from outrider.programs.language import MemoizingInterpreter, ProgramState


@dataclass(eq=False, slots=True)
class Node:
    state: ProgramState
    program: tuple[int, ...]
    hidden: Any  # GRU state; the parent's until the network has evaluated this node
    priors: list[float] = field(default_factory=list)  # negative for an exhausted subtree
    children: dict[int, Node | None] = field(default_factory=dict)


SearchGenerator = Generator[Node]


@dataclass
class SearchTree:
    interpreter: MemoizingInterpreter
    root: Node
    target: ProgramState
    max_depth: int
    remaining_budget: int  # statement executions; revisiting an existing child does not count
    solution: tuple[int, ...] | None = None

    @property
    def is_active(self) -> bool:
        return self.solution is None and self.remaining_budget > 0

    def get_features(self, node: Node) -> list[np.ndarray]:
        """Return the features of each value of `node`, followed by those of each target value."""
        return [*map(self.interpreter.get_features, node.state + self.target)]

    def get_or_create_child(self, node: Node, operation: int) -> Node | None:
        if operation not in node.children:
            self.remaining_budget -= 1
            state = self.interpreter.apply_operation(operation, node.state)
            program = (*node.program, operation)
            if state == self.target:
                self.solution = program
            node.children[operation] = Node(state, program, node.hidden) if state else None
        return node.children[operation]


def run_count_search(tree: SearchTree, should_share_counts: bool) -> SearchGenerator:
    """Repeatedly descend from the root to the child with the highest prior / (visit count + 1).

    With `should_share_counts`, all nodes with equal states share one visit count.
    """
    visit_counts: Counter[Hashable] = Counter()

    def get_visit_count(node: Node | None) -> int:
        return visit_counts[node.state if should_share_counts else node] if node else 0

    node, parent = tree.root, None
    while tree.is_active:
        visit_counts[node.state if should_share_counts else node] += 1
        if len(node.program) < tree.max_depth and not node.priors:
            yield node
        child = None
        while tree.is_active and not child and max(node.priors, default=-1) >= 0:
            scores = [
                prior / (get_visit_count(node.children.get(i)) + 1)
                for i, prior in enumerate(node.priors)
            ]
            operation = scores.index(max(scores))
            is_new = operation not in node.children
            child = tree.get_or_create_child(node, operation)
            if not child:
                node.priors[operation] = -1
            elif is_new and get_visit_count(child):  # its score assumed 0 visits, so select again
                child = None
        if child:
            node, parent = child, node
        elif parent:
            parent.priors[node.program[-1]] = -1
            node, parent = tree.root, None
        else:
            return


def run_beam_search(tree: SearchTree) -> SearchGenerator:
    """Beam search by log probability, doubling the beam width after each failure (Zhang, 1998)."""
    beam_width, is_truncated = 1, True
    while tree.is_active and is_truncated:
        beam, is_truncated = [(0.0, tree.root)], False
        for _ in range(tree.max_depth):
            for _, node in beam:
                if not node.priors:
                    yield node
            candidates = [
                (cost - math.log(prior + 1e-30), node, operation)
                for cost, node in beam
                for operation, prior in enumerate(node.priors)
            ]
            beam = []
            for cost, node, operation in sorted(candidates, key=lambda candidate: candidate[0]):
                if not tree.is_active:
                    return
                if len(beam) == beam_width:
                    is_truncated = True
                    break
                if child := tree.get_or_create_child(node, operation):
                    beam.append((cost, child))
        beam_width *= 2
