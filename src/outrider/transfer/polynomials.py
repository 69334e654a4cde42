"""Learners of monomials and sparse polynomials that reuse structure from previous tasks."""

from itertools import combinations_with_replacement
from math import comb
from typing import NamedTuple

import numpy as np

from outrider.core.errors import OutriderError
from outrider.transfer.feature_cache import FeatureCache

_RELATIVE_TOLERANCE = 1e-5  # relative to max |label|, so that float32 labels pass


class Polynomial(NamedTuple):
    """y = sum over terms t of coefficients[t] * prod over features j of x[j] ** exponents[t, j]."""

    coefficients: np.ndarray  # [terms]
    exponents: np.ndarray  # [terms, features]

    def predict(self, cache: FeatureCache, example_indices: np.ndarray) -> np.ndarray:
        feature_indices = np.flatnonzero(self.exponents.any(0))
        powers = (
            cache(example_indices, feature_indices)[:, None] ** self.exponents[:, feature_indices]
        )
        return powers.prod(-1) @ self.coefficients

    def is_exact_fit(
        self, cache: FeatureCache, labels: np.ndarray, example_indices: np.ndarray
    ) -> bool:
        residual = self.predict(cache, example_indices) - labels[example_indices]
        return _is_exact(residual, labels[example_indices])


class MonomialLearner:
    """Stores a basis of the exponent vectors of previous tasks.

    A monomial in the span of k basis vectors is determined by k of its exponents. If the features
    are independent, each exponent can be estimated without reading the other features.
    """

    def __init__(self, feature_count: int, validation_example_count: int) -> None:
        self._validation_example_count = validation_example_count
        self._exponent_basis = np.zeros((0, feature_count), int)

    def fit_with_reuse(self, cache: FeatureCache, labels: np.ndarray) -> Polynomial | None:
        from scipy import linalg

        if not len(basis := self._exponent_basis):
            return None
        pivot_features = linalg.qr(basis, pivoting=True)[2][: len(basis)]
        pivot_exponents = _estimate_exponents(cache, labels, pivot_features)
        exponents = np.linalg.solve(basis[:, pivot_features].T, pivot_exponents) @ basis
        example_indices = cache.all_example_indices[: self._validation_example_count]
        return _fit_and_validate_monomial(cache, labels, exponents, example_indices)

    def fit_from_scratch(self, cache: FeatureCache, labels: np.ndarray) -> Polynomial | None:
        exponents = _estimate_exponents(cache, labels, np.arange(self._exponent_basis.shape[1]))
        return _fit_and_validate_monomial(cache, labels, exponents, cache.all_example_indices)

    def store_model(self, model: Polynomial) -> None:
        extended_basis = np.vstack([self._exponent_basis, model.exponents])
        if np.linalg.matrix_rank(extended_basis) == len(extended_basis):
            self._exponent_basis = extended_basis


class PolynomialLearner:
    """Stores the features of previous tasks' terms, and tries those first. A reconstruction.

    Fitting is forward selection: add the feature most correlated with the residual, and regress on
    all monomials of the selected features. It requires at least 2 examples per monomial, which
    limits the number of features.
    """

    def __init__(self, feature_count: int, degree: int, max_error_ratio: float) -> None:
        self._max_error_ratio = max_error_ratio
        self._is_known_feature, self._degree = np.zeros(feature_count, bool), degree

    def fit_with_reuse(self, cache: FeatureCache, labels: np.ndarray) -> Polynomial | None:
        return self._fit(cache, labels, np.flatnonzero(self._is_known_feature))

    def fit_from_scratch(self, cache: FeatureCache, labels: np.ndarray) -> Polynomial | None:
        return self._fit(cache, labels, np.arange(len(self._is_known_feature)))

    def store_model(self, model: Polynomial) -> None:
        self._is_known_feature |= model.exponents.any(0)

    def _fit(
        self, cache: FeatureCache, labels: np.ndarray, candidate_features: np.ndarray
    ) -> Polynomial | None:
        x = cache(cache.all_example_indices, candidate_features)
        selected = list[int]()
        residual_variances = list[float]()
        while True:
            terms = _enumerate_terms(len(selected), self._degree)
            basis = np.column_stack([x[:, selected][:, term].prod(-1) for term in terms])
            weights, residual = _solve_least_squares(basis, labels)
            if _is_exact(residual, labels):
                break
            next_term_count = comb(len(selected) + 1 + self._degree, self._degree)
            has_enough_examples = 2 * next_term_count <= len(labels)
            residual_variances.append(residual @ residual / max(len(labels) - len(terms), 1))
            # A term may reduce the residual only once all of its features are selected.
            has_plateaued = (
                len(residual_variances) > self._degree + 1
                and residual_variances[-1]
                > self._max_error_ratio * residual_variances[-self._degree - 2]
            )
            if len(selected) == len(candidate_features) or has_plateaued or not has_enough_examples:
                return None
            selected.append(_select_next_feature(x, residual, selected))
        term_indices = _select_terms(basis, labels, weights)
        exponents = np.zeros((len(term_indices), len(self._is_known_feature)), int)
        for row, term in zip(exponents, term_indices, strict=True):
            np.add.at(row, candidate_features[selected][terms[term]], 1)
        return Polynomial(_solve_least_squares(basis[:, term_indices], labels)[0], exponents)


def _estimate_exponents(
    cache: FeatureCache, labels: np.ndarray, feature_indices: np.ndarray
) -> np.ndarray:
    """Regress log |label| on log |feature|. Omitted features act as noise."""
    example_indices = np.flatnonzero(labels)
    if len(example_indices) <= len(feature_indices):
        raise OutriderError(
            f"A monomial needs more than {len(feature_indices)} examples with a nonzero label."
        )
    log_features = np.log(np.abs(cache(example_indices, feature_indices)) + 1e-300)
    magnitudes = np.abs(labels[example_indices])
    return _solve_least_squares(log_features - log_features.mean(0), np.log(magnitudes))[0].round()


def _fit_and_validate_monomial(
    cache: FeatureCache, labels: np.ndarray, exponents: np.ndarray, example_indices: np.ndarray
) -> Polynomial | None:
    unit_monomial = Polynomial(np.ones(1), exponents.round().astype(int)[None])
    largest_index = np.abs(labels).argmax(keepdims=True)
    with np.errstate(all="ignore"):
        model = unit_monomial._replace(
            coefficients=labels[largest_index] / unit_monomial.predict(cache, largest_index)
        )
        return model if model.is_exact_fit(cache, labels, example_indices) else None


def _is_exact(residual: np.ndarray, labels: np.ndarray) -> bool:
    return bool(np.abs(residual).max() <= _RELATIVE_TOLERANCE * np.abs(labels).max())


def _enumerate_terms(feature_count: int, degree: int) -> list[list[int]]:
    return [
        [*term]
        for term_degree in range(degree + 1)
        for term in combinations_with_replacement(range(feature_count), term_degree)
    ]


def _solve_least_squares(basis: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    from scipy import linalg

    column_scales = np.abs(basis).max(0) + 1e-300
    weights = (
        linalg.lstsq(basis / column_scales, labels, 1e-12, lapack_driver="gelsy")[0] / column_scales
    )
    return weights, labels - basis @ weights


def _select_terms(basis: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the indices of the fewest largest terms that fit `labels` exactly.

    Rounding errors in the labels give every other term a small nonzero weight.
    """
    order = np.argsort(-np.abs(weights) * np.abs(basis).max(0))
    for term_count in range(1, len(order)):
        weights, residual = _solve_least_squares(basis[:, order[:term_count]], labels)
        if _is_exact(residual, labels):
            tolerance = _RELATIVE_TOLERANCE * np.abs(labels).max()
            contributions = np.abs(weights) * np.abs(basis[:, order[:term_count]]).max(0)
            return np.sort(order[:term_count][contributions >= min(tolerance, contributions.max())])
    return np.sort(order)


def _select_next_feature(x: np.ndarray, residual: np.ndarray, selected: list[int]) -> int:
    """Return the unselected feature most correlated with `residual`.

    Each feature and its absolute value are correlated with the residual, with its absolute value,
    and with its product with each selected feature.
    """

    def standardize(columns: np.ndarray) -> np.ndarray:
        return (columns - columns.mean(0)) / (columns.std(0) + 1e-300)

    x = standardize(x)
    columns = [residual, np.abs(residual), residual[:, None] * x[:, selected]]
    targets = standardize(np.column_stack(columns))
    correlations = np.abs(np.vstack([targets.T @ x, targets.T @ standardize(np.abs(x))])).max(0)
    correlations[selected] = -1
    return int(correlations.argmax())
