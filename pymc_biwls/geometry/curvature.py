"""The IWLS precision: the rows' weights carried to the coordinates, plus the priors' curvature."""

import numpy as np

from pymc_biwls.compat.csr import CSR
from pymc_biwls.density.density import Density, WorkingModel
from pymc_biwls.matrices import Matrix, compact, dense, finite, is_small
from pymc_biwls.regression import coordinates_in

_TOO_LONG = 1.5  # a squared step in prior sds; under 2, which a Cauchy gives from any distance
_MOST_HALVINGS = 60


class Curvature:
    """Second-order facts about one density."""

    def __init__(self, density: Density) -> None:
        self.density, self.structure = density, density.structure
        head, effects = self.structure.head, self.structure.effects.coordinate
        self._mixing = mixing = compact(density.layout.mixing)
        self._head_mixing, self.effect_mixing = mixing[:, head], mixing[:, effects]
        if is_small(*self._head_mixing.shape):
            self._head_mixing = dense(self._head_mixing)
        self._driver_places = head.searchsorted(self.structure.drivers)
        has_term = np.zeros(self.structure.size, dtype=bool)
        has_term[coordinates_in(self.structure.blocks, self.structure.priors.other_terms)] = True
        self._head_with_terms = head.searchsorted(self.structure.head_with_terms)
        in_fields = self.structure.mask(
            fields.hyperparameters if (fields := self.structure.fields) else ()
        )
        self._effects_with_terms = (has_term & ~in_fields)[effects]

    def value_jacobian(self, coordinates: np.ndarray) -> np.ndarray:
        """(values, drivers): the slopes of leaves and products, by central differences."""
        slopes = np.zeros((self._mixing.shape[1], len(self.structure.drivers)))
        for column, j in enumerate(self.structure.drivers):
            step = difference_step(coordinates[j])
            ahead, behind = map(self.density.leaves.at, _either_side(coordinates, j, step))
            with np.errstate(all="ignore"):
                slopes[:, column] = (ahead - behind) / (2 * step)
        slopes[: self.structure.size] = 0
        return finite(slopes)

    def head_mixing(self, value_jacobian: np.ndarray) -> Matrix:
        """(columns, head): the slopes of the columns' multipliers."""
        if not len(self.structure.drivers):
            return self._head_mixing
        if isinstance(self._head_mixing, np.ndarray):
            moved = self._head_mixing.copy()
            moved[:, self._driver_places] += self._mixing @ value_jacobian
            return moved
        moved = self._mixing @ CSR(value_jacobian)
        entries = moved.data, self._driver_places[moved.indices], moved.indptr
        return self._head_mixing + CSR(entries, self._head_mixing.shape)

    def likelihood(self, model: WorkingModel, head_mixing: Matrix) -> np.ndarray:
        """X'WX, over the head."""
        return dense(head_mixing.T @ (model.gram @ head_mixing))

    def head_prior(self, coordinates: np.ndarray, data_precision: np.ndarray) -> np.ndarray:
        """The curvature of the priors and other terms over the head, made positive.

        Secants over about one posterior sd give a kink, such as the Laplace's, a useful value.
        """
        precision = np.diag(self.structure.priors.precision[self.structure.head])
        active = self._head_with_terms
        if not len(active):
            return precision
        members = self.structure.head[active]
        slope = self.density.other_gradient(coordinates)[members]
        known = data_precision[active] + precision.diagonal()[active]
        pairs = zip(members, known, strict=True)
        secants = np.array([self._secant_over_one_sd(coordinates, *x)[members] for x in pairs])
        secants = (secants + secants.T) / 2
        own = np.abs(secants.diagonal())
        # Where all is straight, the squared slope tells the scale, as far as nothing balances it.
        missing = np.where(own + known > 1e-6 * slope**2, 0, np.minimum(slope**2, 1e12))
        if missing.any():
            total = self.density.at(coordinates)[1][members]
            missing = np.fmin(np.sqrt(missing), abs(total)) ** 2
        if np.count_nonzero(secants) > np.count_nonzero(own):
            scale = np.sqrt(np.where(own > 0, own, 1.0))
            values, vectors = np.linalg.eigh(secants / scale / scale[:, None])
            secants = (vectors * np.abs(values)) @ vectors.T * scale * scale[:, None]
        np.fill_diagonal(secants, np.abs(secants.diagonal()) + missing)
        precision[np.ix_(active, active)] += secants
        return precision

    def effect_prior(self, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The precision and mean of a Normal that stands in for the effects' prior."""
        effects = self.structure.effects.coordinate
        precision = self.structure.priors.precision[effects]
        added, unknown = np.zeros(len(effects)), precision == 0
        if (members := effects[unknown & self._effects_with_terms]).size:
            # The slope at ±1, over that distance: positive for any prior with one peak near zero
            centred = coordinates.copy()
            centred[members] = 0
            added[unknown & self._effects_with_terms] = self._secant(centred, members, 1.0)[members]
        added = np.maximum(abs(added), 0 if self.structure.fields else 1e-12) * unknown
        return precision + added, self.structure.priors.mean[effects]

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
        ahead, behind = map(self.density.other_gradient, _either_side(coordinates, moved, step))
        return (behind - ahead) / (2 * step)


def difference_step(coordinate: float) -> float:
    """Small beside a log scale's sd, and large beside the coordinate's rounding."""
    return 1e-4 * max(1.0, 1e-3 * abs(coordinate))


def _either_side(point: np.ndarray, moved: np.ndarray | int, step: float) -> np.ndarray:
    sides = np.array([point, point])
    sides[0, moved] += step
    sides[1, moved] -= step
    return sides
