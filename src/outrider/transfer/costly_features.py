"""Lifelong learning with a cost per feature evaluation (Balcan et al., 2017)."""

from typing import Any, Literal, NamedTuple

import numpy as np

from outrider.core.errors import OutriderError
from outrider.core.validation import Fraction, PositiveInt, check_value, parse_finite_array
from outrider.transfer.feature_cache import FeatureCache, ReadFunction
from outrider.transfer.polynomials import MonomialLearner, Polynomial, PolynomialLearner
from outrider.transfer.trees import DecisionTree, TreeLearner

ModelFamily = Literal["trees", "monomials", "polynomials"]


class FitResult(NamedTuple):
    """The result of `CostlyFeatures.learn`.

    Attributes:
        model: The fitted decision tree or polynomial.
        reads: Number of (example, feature) values read.
        reused: Whether the structure stored from previous tasks was sufficient.
    """

    model: DecisionTree | Polynomial
    reads: int
    reused: bool

    def predict(self, read: ReadFunction, examples: int) -> np.ndarray:
        """Predict labels, reading only the features that the model uses.

        Args:
            read: Maps (example indices [n], feature index) to the feature's values [n].
            examples: Number of examples.

        Returns:
            The labels [examples].
        """
        check_value("examples", examples, PositiveInt)
        return self.model.predict(cache := FeatureCache(read, examples), cache.all_example_indices)


class CostlyFeatures:
    """Fits each task with structure from previous tasks, and reads all features only on failure.

    Labels must be noise-free.

    Args:
        features: Number of features per example.
        family: The model class: "trees", "monomials" or "polynomials".
        depth: Maximum depth of a tree.
        degree: Maximum degree of a polynomial.
        validation_example_count: Number of examples on which a reused monomial is checked.
        max_error_ratio: A polynomial's fit fails unless every `degree` + 1 added features reduce
            the residual variance to at most this fraction.

    Attributes:
        reads: Total number of (example, feature) values read by `learn`.
    """

    def __init__(
        self,
        features: int,
        family: ModelFamily,
        *,
        depth: int = 10,
        degree: int = 3,
        validation_example_count: int = 8,
        max_error_ratio: float = 0.95,
    ) -> None:
        for name, value in {"features": features, "depth": depth, "degree": degree}.items():
            check_value(name, value, PositiveInt)
        check_value("validation_example_count", validation_example_count, PositiveInt)
        check_value("max_error_ratio", max_error_ratio, Fraction)
        check_value("family", family, ModelFamily)
        self.family, self.reads = family, 0
        self._learner: Any = {
            "trees": TreeLearner(features, depth),
            "monomials": MonomialLearner(features, validation_example_count),
            "polynomials": PolynomialLearner(features, degree, max_error_ratio),
        }[family]

    def learn(self, read: ReadFunction, labels: Any) -> FitResult:
        """Fit one task, and store its structure for later tasks.

        Args:
            read: Maps (example indices [n], feature index) to the feature's values [n]. No value is
                requested twice.
            labels: One label per example, [examples].

        Returns:
            The model and the number of values read.

        Raises:
            OutriderError: If no model fits the labels exactly.
        """
        if not callable(read):
            raise OutriderError("read must be a function, as in lambda rows, j: table[rows, j].")
        labels = (
            np.asarray(labels) if self.family == "trees" else parse_finite_array("labels", labels)
        )
        if labels.ndim != 1 or not labels.size:
            raise OutriderError(f"labels must be a nonempty 1D array, got shape {labels.shape}.")
        cache = FeatureCache(read, len(labels))
        reused_model = self._learner.fit_with_reuse(cache, labels)
        model = reused_model or self._learner.fit_from_scratch(cache, labels)
        self.reads += cache.read_count
        if model is None:
            suggestions = {"trees": ", or increase depth", "polynomials": ", or increase degree"}
            raise OutriderError(
                f"None of the candidate {self.family} fits these labels exactly. Provide more "
                f"noise-free examples{suggestions.get(self.family, '')}. Previous tasks are kept."
            )
        self._learner.store_model(model)
        return FitResult(model, cache.read_count, reused_model is not None)
