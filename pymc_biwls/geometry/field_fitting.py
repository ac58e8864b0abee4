"""Fit the map of a model's fields to their working Gaussian: sparse, or for a process dense."""

from functools import partial

import numpy as np
import pandas as pd
import scipy.sparse as sp

from pymc_biwls.geometry.curvature import Curvature
from pymc_biwls.geometry.dense_transport import DenseMap
from pymc_biwls.geometry.field_transport import Assembly, FieldMap
from pymc_biwls.geometry.working_effects import WorkingEffects
from pymc_biwls.matrices import dense, root_of_inverse
from pymc_biwls.sparse_cholesky import (
    Cholesky,
    conjugate_gradients,
    for_routines,
)


def fit_dense(
    curvature: Curvature, working: WorkingEffects, here: np.ndarray
) -> tuple[DenseMap, np.ndarray]:
    """The map around the coordinates `here`, and the part of the head's precision that it takes."""
    size, prior, head = len(working.coordinate), working.prior, curvature.structure.head
    coupled = np.flatnonzero(working.coupling.any(axis=0) | working.rates.any(axis=0))
    fixed, lifted = working.sums[:, :-1].T @ working.sums, dense(working.lifted())
    precision = fixed.copy()
    np.add.at(precision, prior[:2], prior.weight * working.values[prior.factor])
    gram = np.ascontiguousarray(dense(working.gram))
    root = root_of_inverse(precision[:, :size] + lifted.T @ gram @ lifted)
    taken = working.coupling.T @ lifted @ root.matrix
    slopes = (np.ascontiguousarray(x.T[coupled]) for x in (working.coupling, working.rates / 2))
    lifting, prior = (
        x.renumbered(partial(np.asarray, dtype=np.uint64)) for x in (working.lifting, prior)
    )
    parts = working.coordinate, lifting, prior, gram, fixed, working.pull
    return DenseMap(*parts, head[coupled], here[head[coupled]], *slopes), taken @ taken.T


def fit_sparse(
    curvature: Curvature, working: WorkingEffects, here: np.ndarray
) -> tuple[FieldMap, np.ndarray]:
    """The same for a sparse precision."""
    assert curvature.density.layout.fields is not None
    (_, order, budget), structure = curvature.density.layout.fields, curvature.structure
    factored = _Factored(working := working.in_order(order), structure.size, budget)
    lifted, x = working.lifted(), here[working.coordinate]
    coupling = lifted.T @ working.coupling
    coupled = np.flatnonzero(coupling.any(axis=0) | working.rates.any(axis=0))
    slope = lifted.T @ (working.pull - working.gram @ (lifted @ x)) + working.prior_slope(x)
    solved = factored.solve(np.vstack([slope, coupling.T[coupled]]))
    anchor, shifts = x + solved[0], solved[1:]
    explained = np.zeros((coupling.shape[1],) * 2)
    explained[np.ix_(coupled, coupled)] = shifts @ coupling[:, coupled]

    upper, sums = factored.cholesky.upper, working.sums[:, :-1].copy()
    # Under an incomplete factor too, the head then moves the effects as it should.
    pulls = (upper.T @ (upper @ shifts.T)).T + (shifts @ sums.T) @ sums
    scale = working.values[structure.effects.scale[order]]
    source, rates, pairs, terms, own = factored.terms(
        anchor, working.pull - working.gram @ (lifted @ anchor), working.rates[order][:, coupled]
    )
    assembly = Assembly(
        structure.head[coupled],
        here[structure.head[coupled]],
        source,
        rates,
        pairs,
        for_routines(terms),
        np.ascontiguousarray(pulls / np.where(scale == 0, np.inf, scale)),
        own[order],
    )
    pattern = *factored.cholesky.factor[:2], *factored.updates()
    field_map = FieldMap(working.coordinate.astype(np.uint64), anchor, assembly, *pattern, sums)
    return field_map, (explained + explained.T) / 2


def _entry_weights(working: WorkingEffects) -> sp.coo_array:
    """The weight between each two entries of the lifting."""
    if len(working.lifting.row) == len(working.coordinate):
        return sp.coo_array(working.gram)
    spread = sp.eye_array(len(working.coordinate), format="csr")[working.lifting.row]
    return sp.coo_array(spread @ sp.csr_array(working.gram) @ spread.T)


def _precision(working: WorkingEffects, weights: sp.coo_array) -> sp.csr_array:
    (left, right), size = weights.coords, len(working.coordinate)
    scales, column = working.values[working.lifting.factor], working.lifting.column
    prior = working.prior.take(working.prior.column < size)
    data = weights.data * scales[left] * scales[right]
    entries = np.append(data, prior.weight * working.values[prior.factor])
    places = np.append(column[left], prior.row), np.append(column[right], prior.column)
    return sp.csr_array((entries, places), shape=(size, size))


class _Factored:
    """The factor at the present values, whose pattern serves for all. The 1 is value `one`."""

    def __init__(self, working: WorkingEffects, one: int, budget: float) -> None:
        self._working, self._one, self._size = working, one, len(working.coordinate)
        self._weights = _entry_weights(working)
        self._matrix = _precision(working, self._weights)
        self.cholesky = Cholesky(self._matrix, budget)
        self._row = np.repeat(np.arange(self._size), np.diff(self.cholesky.upper.indptr))
        self._keys = self._row * self._size + self.cholesky.upper.indices

    def solve(self, rows: np.ndarray) -> np.ndarray:
        """The exact inverse of the precision, times each row."""
        sums = self._working.sums[:, :-1]
        spread = self.cholesky.solve(sums)
        taken = np.linalg.solve(np.eye(len(sums)) + spread @ sums.T, spread)

        def rough_solve(rows: np.ndarray) -> np.ndarray:
            return (solved := self.cholesky.solve(rows)) - (solved @ sums.T) @ taken

        def times(rows: np.ndarray) -> np.ndarray:
            return (self._matrix @ rows.T).T + (rows @ sums.T) @ sums

        if self.cholesky.is_exact:
            return rough_solve(rows)
        return conjugate_gradients(times, rough_solve, rows)

    def _place(self, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        """Among the entries of L', or -1."""
        keys = row.astype(int) * self._size + column
        place = np.minimum(self._keys.searchsorted(keys), len(self._keys) - 1)
        return np.where((self._keys[place] == keys) & (column < self._size), place, -1)

    def updates(self) -> tuple[np.ndarray, np.ndarray]:
        """Each entry below a pivot meets itself and those after it."""
        start, column = self.cholesky.upper.indptr, self.cholesky.upper.indices
        entry = np.arange(len(column))
        counts = (start[self._row + 1] - entry) * (column != self._row)
        left = np.repeat(entry, counts)
        right = left + np.arange(len(left)) - np.repeat(counts.cumsum() - counts, counts)
        target = self._place(column[left], column[right])
        updates = np.column_stack([target, left, right])[target >= 0]
        return updates[:, 1].searchsorted(start).astype(np.uint64), updates.astype(np.uint32)

    def terms(self, anchor: np.ndarray, data_slope: np.ndarray, rates: np.ndarray) -> tuple:
        """An `Assembly`'s source, rates, pairs and terms, and the factor of each lifting entry."""
        working, lifting, prior = self._working, self._working.lifting, self._working.prior
        # A factor's key holds its value's position, and its row of rates: none, half or whole.
        rates, kind = np.unique(rates, axis=0, return_inverse=True)
        rates = np.vstack([np.zeros(rates.shape[1]), rates / 2, rates])
        plain, ties = lifting.factor * len(rates), prior.factor * len(rates)
        one = self._one * len(rates)
        half = plain + 1 + kind[lifting.column]
        whole = half + len(rates) // 2
        pull = len(self._keys) + len(working.sums) * self._size

        i, j = (lifting.column[x] for x in self._weights.coords)
        place = self._place(np.minimum(i, j), np.maximum(i, j))
        entries = *self._weights.coords, self._weights.data, i, j, place
        left, right, weight, i, j, place = (x[place >= 0] for x in entries)
        pressed = weight * anchor[j]
        held = np.bincount(left, pressed * working.values[lifting.factor[right]], len(plain))
        shift, is_own = self.cholesky.shift, prior.row == prior.column
        terms = [  # each a target in `Work.numbers`, two factors and a weight
            (np.where(i <= j, place, -1), half[left], half[right], weight * (1 + shift * (i == j))),
            (self._place(*prior[:2]), ties, one, prior.weight * (1 + shift * is_own)),
            (pull + lifting.column, whole, one, data_slope[lifting.row] + held),
            (pull + i, whole[left], plain[right], -pressed),
            (pull + prior.row, ties, one, -prior.weight * np.append(anchor, 1)[prior.column]),
            (pull + np.arange(self._size), one, one, working.slope_of_sums(anchor)),
        ]
        columns = zip(*(np.broadcast_arrays(*term) for term in terms), strict=True)
        target, first, second, weight = map(np.concatenate, columns)
        is_used = (target >= 0) & (weight != 0)
        keys = np.sort(pd.unique(np.concatenate([[one], plain, half, whole, ties])))
        first, second = keys.searchsorted(first[is_used]), keys.searchsorted(second[is_used])
        pair, pairs = pd.factorize(first * len(keys) + second)
        return (
            keys // len(rates),
            rates[keys % len(rates)],
            np.column_stack(np.divmod(pairs, len(keys))).astype(np.uint32),
            sp.csr_array((weight[is_used], (pair, target[is_used]))),
            keys.searchsorted(whole).astype(np.uint32),
        )
