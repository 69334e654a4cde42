"""A decision tree learner that reuses subtrees from previous tasks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from outrider.core.errors import OutriderError
from outrider.transfer.feature_cache import FeatureCache


class DecisionTree(NamedTuple):
    """A leaf with a `label`, or a split on the binary `feature` with `branches` for 0 and 1."""

    label: Any = None
    feature: int = -1
    branches: tuple[DecisionTree, ...] = ()

    def predict(self, cache: FeatureCache, example_indices: np.ndarray) -> np.ndarray:
        if not self.branches:
            return np.full(len(example_indices), self.label)
        feature_values = _read_binary_features(cache, example_indices, [self.feature])[:, 0]
        predictions = [
            branch.predict(cache, example_indices[feature_values == i])
            for i, branch in enumerate(self.branches)
        ]
        return np.concatenate(predictions)[feature_values.argsort(kind="stable").argsort()]


class TreeLearner:
    """Stores subtrees, and at each node reads only the features that they propose.

    A stored subtree proposes its root's feature at every node. It also proposes a descendant's
    feature if the splits from an ancestor down to the node match its own.
    """

    def __init__(self, feature_count: int, max_depth: int) -> None:
        self._feature_indices = range(feature_count)
        self._max_depth = max_depth
        self._subtrees = list[DecisionTree]()

    def fit_with_reuse(self, cache: FeatureCache, labels: np.ndarray) -> DecisionTree | None:
        return self._grow_tree(
            cache,
            labels,
            lambda matching_subtrees: sorted({subtree.feature for subtree in matching_subtrees}),
        )

    def fit_from_scratch(self, cache: FeatureCache, labels: np.ndarray) -> DecisionTree | None:
        return self._grow_tree(cache, labels, lambda matching_subtrees: self._feature_indices)

    def store_model(
        self, tree: DecisionTree, matching_subtrees: Sequence[DecisionTree] = ()
    ) -> None:
        """Store each maximal subtree of `tree` whose root feature no stored subtree proposes."""
        matching_subtrees = [*matching_subtrees, *self._subtrees]
        if tree.branches and all(subtree.feature != tree.feature for subtree in matching_subtrees):
            self._subtrees.append(tree)
            return
        for branch_index, branch in enumerate(tree.branches):
            self.store_model(
                branch, _get_child_subtrees(matching_subtrees, tree.feature, branch_index)
            )

    def _grow_tree(
        self,
        cache: FeatureCache,
        labels: np.ndarray,
        get_candidate_features: Callable[[list[DecisionTree]], Sequence[int]],
    ) -> DecisionTree | None:
        class_labels, classes = np.unique(labels, return_inverse=True)

        def grow_node(
            example_indices: np.ndarray, matching_subtrees: list[DecisionTree], depth: int
        ) -> DecisionTree | None:
            node_classes = classes[example_indices]
            matching_subtrees = matching_subtrees + self._subtrees
            if (node_classes == node_classes[0]).all():
                return DecisionTree(class_labels[node_classes[0]].item())
            feature_indices = get_candidate_features(matching_subtrees)
            if depth == self._max_depth or not feature_indices:
                return None
            binary_features = _read_binary_features(cache, example_indices, feature_indices)
            entropies = compute_split_entropy(binary_features, node_classes)
            if not np.isfinite(entropies.min()):
                return None
            best_index = int(entropies.argmin())
            feature = feature_indices[best_index]
            feature_values = binary_features[:, best_index]
            branches = []
            for branch_index in (0, 1):
                branch = grow_node(
                    example_indices[feature_values == branch_index],
                    _get_child_subtrees(matching_subtrees, feature, branch_index),
                    depth + 1,
                )
                if branch is None:
                    return None
                branches.append(branch)
            return DecisionTree(None, feature, tuple(branches))

        return grow_node(cache.all_example_indices, [], 0)


def compute_split_entropy(binary_features: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return the conditional entropy [features] of `classes` given each binary feature.

    `binary_features` is [examples, features]. A constant feature gets infinity.
    """
    one_hot_classes = np.eye(classes.max() + 1)[classes]
    positive_counts = binary_features.T @ one_hot_classes
    counts = np.stack([one_hot_classes.sum(0) - positive_counts, positive_counts])
    branch_sizes = counts.sum(-1, keepdims=True)
    entropy = -(counts * np.log(np.maximum(counts, 1) / np.maximum(branch_sizes, 1))).sum((0, 2))
    return np.where(branch_sizes.all((0, 2)), entropy / len(classes), np.inf)


def _get_child_subtrees(
    matching_subtrees: list[DecisionTree], feature: int, branch_index: int
) -> list[DecisionTree]:
    children = (
        subtree.branches[branch_index]
        for subtree in matching_subtrees
        if subtree.feature == feature
    )
    return [subtree for subtree in children if subtree.branches]


def _read_binary_features(
    cache: FeatureCache, example_indices: np.ndarray, feature_indices: Sequence[int]
) -> np.ndarray:
    values = cache(example_indices, feature_indices)
    if (is_invalid := (values != 0) & (values != 1)).any():
        raise OutriderError(f"A tree's features must be 0 or 1, got {values[is_invalid][0]:g}.")
    return values
