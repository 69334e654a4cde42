"""Action sequences stored as linked lists that share their prefixes.

A path is the pair (parent path, last action). Nodes that no cell references are garbage-collected.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from outrider.core.spaces import EnvironmentSpec
from outrider.core.types import Action

type ActionPath = tuple[Any, bytes] | None  # None is the empty path


class ActionTree(NamedTuple):
    """Action paths as arrays, for a checkpoint. Parents precede children; the root is -1."""

    parent_indices: np.ndarray
    packed_actions: np.ndarray  # the concatenated bytes of each node's action


def pack_actions(action: Action) -> list[bytes]:
    """Encode each action of a batch as the bytes that a path stores."""
    return [row.tobytes() for row in np.hstack(action, dtype=np.float32)]


def unpack_actions(spec: EnvironmentSpec, path: ActionPath, ancestor: ActionPath = None) -> Action:
    """Return the actions [steps, ...] of `path` after `ancestor` (by default, all of them)."""
    packed = []
    while path is not ancestor and path is not None:
        path, action = path
        packed.append(action)
    discrete_count = len(spec.discrete_sizes)
    flat = np.frombuffer(b"".join(reversed(packed)), np.float32)
    rows = flat.reshape(len(packed), discrete_count + spec.continuous_size)
    return Action(rows[:, :discrete_count].astype(np.int32), rows[:, discrete_count:])


def serialize_paths(paths: Iterable[ActionPath]) -> tuple[ActionTree, np.ndarray]:
    """Return the tree of `paths`, and the index of each path's last node."""
    index_by_id, actions, end_node_indices = {id(None): -1}, [], []
    parent_indices: list[int] = []
    for path in paths:
        node, new_nodes = path, []
        while node is not None and id(node) not in index_by_id:
            new_nodes.append(node)
            node = node[0]
        for node in reversed(new_nodes):
            index_by_id[id(node)] = len(parent_indices)
            parent_indices.append(index_by_id[id(node[0])])
            actions.append(node[1])
        end_node_indices.append(index_by_id[id(path)])
    tree = ActionTree(
        np.array(parent_indices, np.int64), np.frombuffer(b"".join(actions), np.uint8)
    )
    return tree, np.array(end_node_indices, np.int64)


def deserialize_paths(tree: ActionTree, end_node_indices: np.ndarray) -> list[ActionPath]:
    nodes: dict[int, ActionPath] = {-1: None}
    node_count = len(tree.parent_indices)
    actions = tree.packed_actions.reshape(
        node_count, len(tree.packed_actions) // max(node_count, 1)
    )
    rows = zip(tree.parent_indices.tolist(), actions, strict=True)
    for node_index, (parent_index, action) in enumerate(rows):
        nodes[node_index] = (nodes[parent_index], action.tobytes())
    return [nodes[end_index] for end_index in end_node_indices.tolist()]
