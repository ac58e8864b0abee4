"""The IWLS precision: the rows' weights carried to the coordinates, plus the priors' curvature."""

import numpy as np

from pymc_biwls.compat.csr import CSR
from pymc_biwls.density.density import Density, WorkingModel
from pymc_biwls.density.stages import Moves, on_either_side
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
        drivers, leaves, size = self.structure.drivers, self.density.leaves, self.structure.size
        slopes = np.zeros((self._mixing.shape[1], len(drivers)))
        if len(drivers):
            steps, tape = difference_step(coordinates[drivers]), leaves.tape
            moves = Moves(drivers, steps, np.arange(size, len(slopes)))
            ahead, behind = on_either_side(leaves.forward, tape, tape.values, coordinates, moves)
            with np.errstate(all="ignore"):
                slopes[size:] = finite((ahead - behind).T / (2 * steps))
        return slopes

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
        secants = self._secants_over_one_sd(coordinates, members, known)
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
            is_member = np.bincount(members, minlength=len(coordinates)) > 0
            # The slope at ±1, over that distance: positive for any prior with one peak near zero
            behind, ahead = (
                self.density.other_gradient(np.where(is_member, side, coordinates))[members]
                for side in (-1.0, 1.0)
            )
            added[unknown & self._effects_with_terms] = (behind - ahead) / 2
        added = np.maximum(abs(added), 0 if self.structure.fields else 1e-12) * unknown
        return precision + added, self.structure.priors.mean[effects]

    def _secants_over_one_sd(
        self, coordinates: np.ndarray, members: np.ndarray, known: np.ndarray
    ) -> np.ndarray:
        """The sd depends on the secant itself, so a narrow prior is closed in on."""
        steps, left = np.fmax(known, 1.0) ** -0.5, np.arange(len(members))
        secants = np.empty((len(members), len(members)))
        for _ in range(_MOST_HALVINGS):
            moves = Moves(members[left], steps, members)
            secants[left] = self.density.other_secants(coordinates, moves)
            is_long = steps**2 * (own := secants[left, left]) >= _TOO_LONG
            if not is_long.any():
                break
            left, steps = left[is_long], steps[is_long]
            steps = np.clip(own[is_long] ** -0.5, steps / 100, steps / 2)
        return secants


def difference_step(coordinates: np.ndarray) -> np.ndarray:
    """Small beside a log scale's sd, and large beside the coordinate's rounding."""
    return 1e-4 * np.maximum(1.0, 1e-3 * abs(coordinates))
