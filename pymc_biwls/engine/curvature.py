"""The IWLS precision: the rows' weights carried to the coordinates, plus the priors' curvature."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from pymc_biwls.engine.row_pass import WEIGHTS
from pymc_biwls.engine.target import Target

_SMALL = 40_000  # entries up to which NumPy's matrices beat SciPy's sparse ones
_TOO_LONG = 1.5  # a squared step in prior sds; under 2, which a Cauchy gives from any distance
_MOST_HALVINGS = 60


class WorkingModel(NamedTuple):
    """The likelihood as a quadratic in the values, averaged over some points."""

    coordinates: np.ndarray
    values: np.ndarray
    scores: np.ndarray
    gram: np.ndarray | sp.csr_array
    """Both over the design's columns."""


def working_model(target: Target, points: Sequence[np.ndarray] | np.ndarray) -> WorkingModel:
    for weights in target.weights:
        weights[:] = 0
    values, scores = np.zeros_like(target.values), np.zeros_like(target.scores)
    for point in points:
        target.at(point, WEIGHTS)
        values += target.values
        scores += target.scores
    likelihoods = target.structure.likelihoods
    grams = [
        x.design.gram(w) / len(points) for x, w in zip(likelihoods, target.weights, strict=True)
    ]
    gram = grams[0] if len(grams) == 1 else sp.block_diag([sp.coo_array(x) for x in grams], "csr")
    return WorkingModel(np.mean(points, axis=0), values / len(points), scores / len(points), gram)


class Curvature:
    """Second-order facts about one target."""

    def __init__(self, target: Target) -> None:
        self._target, structure = target, target.structure
        self._is_small = np.prod(structure.mixing.shape) <= _SMALL
        mixing = structure.mixing.toarray() if self._is_small else structure.mixing
        self._mixing = mixing
        self._head_mixing = mixing[:, structure.head]
        self.effect_mixing = mixing[:, structure.effects.coordinate]
        has_term = structure.coordinates_of(structure.other_terms)
        count, place = len(structure.drivers), np.searchsorted(structure.head, structure.drivers)
        if count:
            entries = np.ones(count), place, np.arange(count + 1)
            places = sp.csr_array(entries, shape=(count, len(structure.head)))
            self._driver_places = places.toarray() if self._is_small else places
        self._head_with_terms = np.flatnonzero(has_term[structure.head])
        self._effects_with_terms = has_term[structure.effects.coordinate]

    def value_jacobian(self, coordinates: np.ndarray) -> np.ndarray:
        """(values, drivers): the slopes of leaves and products, by central differences."""
        target, structure = self._target, self._target.structure
        slopes = np.zeros((len(target.values), len(structure.drivers)))
        for column, j in enumerate(structure.drivers):
            step = 1e-4 * max(1.0, 1e-3 * abs(coordinates[j]))
            for sign in (1, -1):
                target.point.coordinates[:] = coordinates
                target.point.coordinates[j] += sign * step
                target.to_values(work=0)
                slopes[:, column] += target.values * (sign / (2 * step))
        slopes[: structure.size] = 0
        return np.nan_to_num(slopes, posinf=0, neginf=0)

    def head_mixing(self, value_jacobian: np.ndarray) -> np.ndarray | sp.csr_array:
        """(columns, head): the slopes of the columns' multipliers."""
        structure = self._target.structure
        if not len(structure.drivers):
            return self._head_mixing
        moved = self._mixing @ (value_jacobian if self._is_small else sp.csr_array(value_jacobian))
        return self._head_mixing + moved @ self._driver_places

    def likelihood(self, model: WorkingModel, head_mixing: np.ndarray | sp.csr_array) -> np.ndarray:
        """X'WX, over the head."""
        return dense(head_mixing.T @ (model.gram @ head_mixing))

    def head_prior(self, coordinates: np.ndarray, data_precision: np.ndarray) -> np.ndarray:
        """The curvature of the priors and other terms over the head, made positive.

        Secants over about one posterior sd give a kink, such as the Laplace's, a useful value.
        """
        structure, active = self._target.structure, self._head_with_terms
        precision = np.diag(structure.prior_precision[structure.head])
        if not len(active):
            return precision
        members = structure.head[active]
        slope = self.other_gradient(coordinates)[members]
        known = data_precision[active] + np.diagonal(precision)[active]
        secants = np.array(
            [
                self._secant_over_one_sd(coordinates, j, precision)[members]
                for j, precision in zip(members, known, strict=True)
            ]
        )
        secants = (secants + secants.T) / 2
        diagonal = np.abs(np.diagonal(secants))
        # Where the term is straight, its squared slope tells the scale.
        missing = np.where(diagonal > 1e-6 * slope**2, 0, np.minimum(slope**2, 1e12))
        if np.count_nonzero(secants) > np.count_nonzero(diagonal):
            scale = np.sqrt(np.where(diagonal > 0, diagonal, 1.0))
            values, vectors = scipy.linalg.eigh(secants / scale / scale[:, None])
            secants = (vectors * np.abs(values)) @ vectors.T * scale * scale[:, None]
        precision[np.ix_(active, active)] += np.where(
            np.eye(len(active)), np.abs(secants) + missing, secants
        )
        return precision

    def effect_prior(self, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The precision and mean of a Normal that stands in for each effect's prior."""
        structure = self._target.structure
        effects = structure.effects.coordinate
        precision, mean = structure.prior_precision[effects], structure.prior_mean[effects]
        unknown = self._effects_with_terms & (precision == 0)
        if unknown.any():
            # The slope at ±1, over that distance: positive for any prior with one peak near zero
            centred = coordinates.copy()
            centred[effects[unknown]] = 0
            secant = self._secant(centred, effects[unknown], 1.0)[effects[unknown]]
            precision[unknown] = np.abs(secant)
        return np.maximum(precision, 1e-12), mean

    def _secant_over_one_sd(self, coordinates: np.ndarray, moved: int, known: float) -> np.ndarray:
        """The sd depends on the secant itself, so a narrow prior is closed in on."""
        step = max(known, 1.0) ** -0.5
        for _ in range(_MOST_HALVINGS):
            secant = self._secant(coordinates, moved, step)
            if step**2 * secant[moved] < _TOO_LONG:
                break
            step = max(min(step / 2, secant[moved] ** -0.5), step / 100)
        return secant

    def _secant(self, coordinates: np.ndarray, moved: np.ndarray | int, step: float) -> np.ndarray:
        ahead, behind = coordinates.copy(), coordinates.copy()
        ahead[moved] += step
        behind[moved] -= step
        change = self.other_gradient(behind) - self.other_gradient(ahead)
        return change / (2 * step)

    def other_gradient(self, coordinates: np.ndarray) -> np.ndarray:
        """Of the terms that are neither likelihoods nor Normal priors."""
        target = self._target
        target.point.coordinates[:], target.coordinate_gradient[:] = coordinates, 0
        target.other_terms(work=0)
        return np.nan_to_num(target.coordinate_gradient, posinf=0, neginf=0)


def dense(matrix: np.ndarray | sp.sparray) -> np.ndarray:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()
