"""The working Gaussian of a model's fields and other effects, as functions of the values."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from pymc_biwls.density.density import WorkingModel
from pymc_biwls.geometry.curvature import Curvature
from pymc_biwls.matrices import Matrix, dense
from pymc_biwls.regression import Entries, stacked

_RATE_STEP = 0.25  # to which rates are rounded, so that effects share their factors


class WorkingEffects(NamedTuple):
    """Effects are numbered from 0, and the number after the last stands for a 1."""

    coordinate: np.ndarray
    values: np.ndarray
    lifting: Entries
    """From the effects to their coefficients: each one's own scale, then the links."""
    prior: Entries
    sums: np.ndarray
    """As in `Fields`, with any Normal prior added, and the long rows held at `values`."""
    gram: Matrix
    pull: np.ndarray
    """The data's gradient in the coefficients is `pull - gram @ coefficients`."""
    coupling: np.ndarray
    rates: np.ndarray
    """Both are (coefficients, head): the slopes of minus the pull, and of the log of the weight."""

    def lifted(self) -> sp.csr_array:
        entries = self.values[self.lifting.factor], self.lifting[:2]
        return sp.csr_array(entries, shape=(len(self.coordinate),) * 2)

    def prior_slope(self, x: np.ndarray) -> np.ndarray:
        row, column, factor, weight = self.prior
        tied = np.bincount(row, weight * self.values[factor] * np.append(x, 1)[column], len(x))
        return self.slope_of_sums(x) - tied

    def slope_of_sums(self, x: np.ndarray) -> np.ndarray:
        return -(self.sums @ np.append(x, 1)) @ self.sums[:, :-1]

    def in_order(self, order: np.ndarray) -> WorkingEffects:
        """With the effects renumbered. Their coefficients keep their numbers."""
        rank = np.append(order.argsort(), len(order))
        return self._replace(
            coordinate=self.coordinate[order],
            lifting=self.lifting._replace(column=rank[self.lifting.column]),
            prior=Entries(rank[self.prior.row], rank[self.prior.column], *self.prior[2:]),
            sums=self.sums[:, np.append(order, len(order))],
        )


def working_effects(
    curvature: Curvature, model: WorkingModel, head_mixing: Matrix
) -> WorkingEffects:
    structure, effects = curvature.structure, curvature.structure.effects
    assert structure.fields is not None
    _, ties, long_rows, _ = structure.fields
    values, size = curvature.density.leaves.at(model.coordinates), len(effects.coordinate)
    own, one, place = (
        np.arange(size),
        np.full(size, structure.size),
        np.full(structure.size + 1, size),
    )
    place[effects.coordinate] = own
    owners, sources = np.repeat(own, np.diff(effects.link_start)), place[effects.link_source]
    lifting = [
        Entries(own, own, effects.scale, np.ones(size)),
        Entries(owners, sources, effects.link_scale, np.ones(len(owners))),
    ]
    precision, mean = curvature.effect_prior(model.coordinates)
    prior = [
        Entries(place[ties.row], place[ties.column], ties.factor, ties.weight),
        Entries(own, own, one, precision),
        Entries(own, np.full(size, size), one, -precision * mean),
    ]
    sums = np.zeros((long_rows.row.max(initial=-1) + 1, size + 1))
    entries = long_rows.weight * values[long_rows.factor]
    np.add.at(sums, (long_rows.row, place[long_rows.column]), entries)

    mixing = curvature.effect_mixing
    gram = (weighted := mixing.T @ model.gram) @ mixing
    pull = mixing.T @ model.scores + gram @ model.values[effects.coordinate]
    data = gram, pull, dense(weighted @ head_mixing), _rates(curvature, model.coordinates)
    return WorkingEffects(effects.coordinate, values, stacked(lifting), stacked(prior), sums, *data)


def _rates(curvature: Curvature, centre: np.ndarray) -> np.ndarray:
    head, density = curvature.structure.head, curvature.density
    rates = np.zeros((len(centre) - len(head), len(head)))

    def log_weights(point: np.ndarray) -> np.ndarray:
        diagonal = density.working_model([point]).gram.diagonal()
        return np.log(curvature.effect_mixing.T**2 @ diagonal + 1e-300)

    if len(density.layout.dispersions):
        base = log_weights(centre)
        for j in density.layout.dispersions:
            moved = log_weights(centre + _RATE_STEP * (np.arange(len(centre)) == j))
            rates[:, head.searchsorted(j)] = (moved - base) / _RATE_STEP
    return _RATE_STEP * np.round(np.nan_to_num(rates) / _RATE_STEP)
