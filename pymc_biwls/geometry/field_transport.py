"""The map from whitened u to a model's fields and other effects, and its derivative.

The factor follows the hyperparameters θ. With the rows' weights held, the working Gaussian of the
effects has a sparse precision Q(θ) = LL', and at a held anchor the gradient r(θ):

    effects = anchor + L'⁻¹(L⁻¹r + u)        log Jacobian = -Σ log Lᵢᵢ

A long row v of the prior, such as a sum to zero, would fill Q. It stays out, and the factor of
Q + vv' is taken as L(I + qq')^½ with q = L⁻¹v. Any such factor gives exact draws, so L may lack
some of its entries.
"""

import math
from typing import NamedTuple

import numpy as np

from pymc_biwls.density.leaves import Leaves
from pymc_biwls.density.stages import Tape
from pymc_biwls.native.routine import INVERSE, ORDER, Routine, bind, copy, loop, summing
from pymc_biwls.native.vector_math import add, dot
from pymc_biwls.sparse_cholesky import LEAST_PIVOT, NEXT, Sparse, solve_lower, solve_upper


class Assembly(NamedTuple):
    """How Q and r follow from the values, through *factors*.

    A factor is `values[source] * exp(rates @ deviation)`, for the deviation of the `coupled` head
    coordinates from their `centre`. The exponential lets the weights follow a dispersion.
    """

    coupled: np.ndarray
    centre: np.ndarray
    source: np.ndarray
    rates: np.ndarray
    pairs: np.ndarray
    terms: Sparse
    """For each pair of factors, the multiples of their product that add to `Work.numbers`."""
    coupling: np.ndarray
    """(coupled, effects): how the deviation lessens r, in units of each effect's `own_factor`."""
    own_factor: np.ndarray


class FieldMap(NamedTuple):
    """The effects are in the order of their elimination."""

    coordinate: np.ndarray
    anchor: np.ndarray
    assembly: Assembly
    start: np.ndarray
    column: np.ndarray
    """The pattern of L'."""
    update_start: np.ndarray
    updates: np.ndarray
    """For each column of L, rows of (target, left, right): the first entry loses a product."""
    sums: np.ndarray

    def routines(self, leaves: Leaves, u: np.ndarray, gradient: np.ndarray) -> list[Routine]:
        """From the effects' `u` to the tape or back, and from the tape to `gradient`."""
        shared = self, self._work(), leaves.tape
        back = bind(colour_field_back, *shared, self._work(), gradient)
        return [bind(colour_field, ORDER, *shared, u), back]

    def _work(self) -> Work:
        size, entries, count = len(self.anchor), len(self.column), len(self.sums) + 1
        numbers = np.zeros(entries + count * size)
        factor = Sparse(self.start, self.column, numbers[:entries])
        factors, coupled = self.assembly.rates.shape
        rest = coupled, factors, factors, size, size, size, count, (count, count)
        return Work(numbers, factor, numbers[entries:].reshape(count, size), *map(np.zeros, rest))


class Work(NamedTuple):
    """What the way there leaves for the way back; a second one holds the derivatives in it."""

    numbers: np.ndarray
    factor: Sparse
    vectors: np.ndarray
    """Each long row and then r, whitened. Both this and the factor are views of `numbers`."""
    deviation: np.ndarray
    boosts: np.ndarray
    factors: np.ndarray
    shift: np.ndarray
    white: np.ndarray
    moved: np.ndarray
    stretches: np.ndarray
    """√(1 + q'q)"""
    overlaps: np.ndarray


@loop
def _assemble(held: Assembly, work: Work, tape: Tape) -> None:
    terms, factors, pull = held.terms, work.factors, work.vectors[-1]
    work.numbers[:] = work.shift[:] = 0.0
    for k, j in enumerate(held.coupled):
        work.deviation[k] = tape.coordinates[j] - held.centre[k]
        add(work.shift, work.deviation[k], held.coupling[k])
    for m, source in enumerate(held.source):
        work.boosts[m] = math.exp(dot(held.rates[m], work.deviation))
        factors[m] = tape.values[source] * work.boosts[m]
    for pair, (left, right) in enumerate(held.pairs):
        product = factors[left] * factors[right]
        for t in range(terms.start[pair], terms.start[pair + 1]):
            work.numbers[terms.column[t]] += terms.entry[t] * product
    for i in range(len(pull)):
        pull[i] -= factors[held.own_factor[i]] * work.shift[i]


@summing
def _assemble_back(held: Assembly, work: Work, tape: Tape, by: Work) -> None:
    terms, factors, by_pull = held.terms, work.factors, by.vectors[-1]
    by.factors[:] = 0.0
    for i in range(len(by_pull) if len(held.coupled) else 0):
        by.factors[held.own_factor[i]] -= by_pull[i] * work.shift[i]
        by.shift[i] = -by_pull[i] * factors[held.own_factor[i]]
    for pair, (left, right) in enumerate(held.pairs):
        by_product = 0.0
        for t in range(terms.start[pair], terms.start[pair + 1]):
            by_product += terms.entry[t] * by.numbers[terms.column[t]]
        by.factors[left] += by_product * factors[right]
        by.factors[right] += by_product * factors[left]
    for k in range(len(held.coupled)):
        by.deviation[k] = dot(by.shift, held.coupling[k])
    for m, source in enumerate(held.source):
        tape.adjoint[source] += by.factors[m] * work.boosts[m]
        add(by.deviation, by.factors[m] * factors[m], held.rates[m])
    for k, j in enumerate(held.coupled):
        tape.gradient[j] += by.deviation[k]


@loop
def _factorise(held: FieldMap, entry: np.ndarray, floors: np.ndarray) -> float:
    """Turn Q into L, and return its log-determinant."""
    start, updates, log_determinant, determinant = held.start, held.updates, 0.0, 1.0
    for j in range(len(floors)):
        floors[j] = LEAST_PIVOT * entry[start[j]]
    for j in range(len(floors)):
        pivot = entry[start[j]] = math.sqrt(max(entry[start[j]], floors[j], 1e-200))
        inverse = 1.0 / pivot
        for p in range(start[j] + NEXT, start[j + 1]):
            entry[p] *= inverse
        for t in range(held.update_start[j], held.update_start[j + 1]):
            entry[updates[t, 0]] -= entry[updates[t, 1]] * entry[updates[t, 2]]
        determinant *= pivot
        if not 1e-100 < determinant < 1e100:
            log_determinant, determinant = log_determinant + math.log(determinant), 1.0
    return log_determinant + math.log(determinant)


@loop
def _factorise_back(held: FieldMap, entry: np.ndarray, by_entry: np.ndarray) -> None:
    """From the derivatives in L to those in Q, with the log Jacobian's."""
    start, updates = held.start, held.updates
    for j in range(len(held.anchor) - 1, -1, -1):
        for t in range(held.update_start[j], held.update_start[j + 1]):
            slope, left, right = by_entry[updates[t, 0]], updates[t, 1], updates[t, 2]
            by_entry[left] -= slope * entry[right]
            by_entry[right] -= slope * entry[left]
        inverse = 1.0 / entry[start[j]]
        by_pivot = by_entry[start[j]] - inverse
        for p in range(start[j] + NEXT, start[j + 1]):
            by_entry[p] *= inverse
            by_pivot -= by_entry[p] * entry[p]
        by_entry[start[j]] = 0.5 * by_pivot * inverse


@loop
def _subtract_outer(factor: Sparse, by_row: np.ndarray, by_column: np.ndarray) -> None:
    for j in range(len(by_column)):
        for p in range(factor.start[j], factor.start[j + 1]):
            factor.entry[p] -= by_row[factor.column[p]] * by_column[j]


@loop
def _shrink(q: np.ndarray, stretch: float, x: np.ndarray) -> float:
    """Replace x by (I + qq')^-½ x, and return q'x as it was."""
    overlap = dot(q, x)
    add(x, -overlap / (stretch * (1 + stretch)), q)
    return overlap


@loop
def _shrink_back(
    q: np.ndarray, stretch: float, overlap: float, x: np.ndarray, by_q: np.ndarray, by_x: np.ndarray
) -> None:
    """This also restores x."""
    share = 1.0 / (stretch * (1 + stretch))
    add(x, share * overlap, q)
    add(by_q, -share * overlap, by_x)
    by_overlap = -share * _shrink(q, stretch, by_x)
    add(by_q, by_overlap, x)
    add(by_q, -by_overlap * overlap * share * (2 + 1 / stretch), q)


@loop
def _prepare(held: FieldMap, work: Work, tape: Tape) -> None:
    """All that depends on the head alone, with the log Jacobian."""
    _assemble(held.assembly, work, tape)
    tape.log_f[0] -= _factorise(held, work.factor.entry, work.moved)
    for a in range(len(work.vectors)):
        vector = work.vectors[a]
        if a < len(held.sums):
            add(vector, 1.0, held.sums[a])
        solve_lower(work.factor, vector)
        for b in range(a):
            work.overlaps[b, a] = _shrink(work.vectors[b], work.stretches[b], vector)
        if a < len(held.sums):
            work.stretches[a] = math.sqrt(1 + dot(vector, vector))
            tape.log_f[0] -= math.log(work.stretches[a])


@loop
def colour_field(order: int, held: FieldMap, work: Work, tape: Tape, u: np.ndarray) -> None:
    _prepare(held, work, tape)
    if order == INVERSE:
        _whiten(held, work, tape, u)
        return
    for i in range(len(u)):
        work.white[i] = work.vectors[-1, i] + u[i]
    for a in range(len(held.sums) - 1, -1, -1):
        work.overlaps[a, a] = _shrink(work.vectors[a], work.stretches[a], work.white)
    copy(work.white, work.moved)
    solve_upper(work.factor, work.moved)
    for i, j in enumerate(held.coordinate):
        tape.coordinates[j] = held.anchor[i] + work.moved[i]


@loop
def _whiten(held: FieldMap, work: Work, tape: Tape, u: np.ndarray) -> None:
    for j in range(len(u)):
        u[j] = 0.0
        for p in range(held.start[j], held.start[j + 1]):
            i = held.column[p]
            u[j] += work.factor.entry[p] * (tape.coordinates[held.coordinate[i]] - held.anchor[i])
    for a, q in enumerate(work.vectors[:-1]):
        add(u, dot(q, u) / (1 + work.stretches[a]), q)
    add(u, -1.0, work.vectors[-1])


@loop
def colour_field_back(
    held: FieldMap, work: Work, tape: Tape, by: Work, gradient: np.ndarray
) -> None:
    """The gradient in the effects' u, and their share of that in the values and the head."""
    vectors, stretches, overlaps = work.vectors, work.stretches, work.overlaps
    by.numbers[:] = 0.0
    for i, j in enumerate(held.coordinate):
        gradient[i] = tape.gradient[j]
    solve_lower(work.factor, gradient)
    _subtract_outer(by.factor, work.moved, gradient)
    for a in range(len(held.sums)):
        q = vectors[a]
        _shrink_back(q, stretches[a], overlaps[a, a], work.white, by.vectors[a], gradient)
        add(by.vectors[a], -1.0 / (stretches[a] * stretches[a]), q)
    add(by.vectors[-1], 1.0, gradient)
    for a in range(len(vectors) - 1, -1, -1):
        vector, by_vector = vectors[a], by.vectors[a]
        for b in range(a - 1, -1, -1):
            _shrink_back(vectors[b], stretches[b], overlaps[b, a], vector, by.vectors[b], by_vector)
        solve_upper(work.factor, by_vector)
        _subtract_outer(by.factor, by_vector, vector)
    _factorise_back(held, work.factor.entry, by.factor.entry)
    _assemble_back(held.assembly, work, tape, by)
