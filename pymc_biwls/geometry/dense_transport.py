"""The map of `field_transport.py` for a Gaussian process, whose factors are dense.

The coefficients are Λ(θ) times the effects, with Λ lower triangular. For their held weights G and
pull t, and the prior's precision P and pull p:

    LL' = P + Λ'GΛ        effects = L'⁻¹(L⁻¹(p + Λ't) + u)

This never inverts a covariance, which may be nearly singular. LAPACK reads each square array here
as its transpose, so `lift[j, i]` is Λᵢⱼ.
"""

import math
from typing import NamedTuple

import numpy as np

from pymc_biwls.density.leaves import Leaves
from pymc_biwls.density.stages import Tape
from pymc_biwls.geometry.lapack import (
    OVER_TRIANGLE,
    TIMES,
    TIMES_TRIANGLE,
    Library,
    by_triangle,
    factorise,
    fortran,
    library,
    solve_lower,
    solve_upper,
)
from pymc_biwls.native.routine import INVERSE, ORDER, Routine, bind, copy, loop
from pymc_biwls.native.vector_math import add, dot
from pymc_biwls.regression import Entries


class DenseMap(NamedTuple):
    coordinate: np.ndarray
    lifting: Entries
    prior: Entries
    """Its last column is minus the pull."""
    weights: np.ndarray
    fixed_precision: np.ndarray
    pull: np.ndarray
    coupled: np.ndarray
    centre: np.ndarray
    coupling: np.ndarray
    rates: np.ndarray
    """Both are (coupled, effects): the slopes of minus the pull, and of the root of the weights."""

    def routines(self, leaves: Leaves, u: np.ndarray, gradient: np.ndarray) -> list[Routine]:
        """From the effects' `u` to the tape or back, and from the tape to `gradient`."""
        size = len(u)
        work = DenseWork(*np.zeros((5, size, size)), *np.zeros((7, size)))
        shared = self, library(size), work, leaves.tape
        return [bind(colour_dense, ORDER, *shared, u), bind(colour_dense_back, *shared, gradient)]


class DenseWork(NamedTuple):
    lift: np.ndarray
    weighted: np.ndarray
    """GΛ"""
    factor: np.ndarray
    by_precision: np.ndarray
    by_lift: np.ndarray
    boost: np.ndarray
    pull: np.ndarray
    mean: np.ndarray
    """L⁻¹(p + Λ't), to which `white` adds u"""
    white: np.ndarray
    moved: np.ndarray
    by_pull: np.ndarray
    by_boost: np.ndarray


@loop
def _prepare(held: DenseMap, f: Library, work: DenseWork, tape: Tape) -> None:
    """All that depends on the head alone, with the log Jacobian."""
    lifting, prior, size = held.lifting, held.prior, len(held.pull)
    work.boost[:] = 0.0
    copy(held.pull, work.pull)
    for k, j in enumerate(held.coupled):
        add(work.boost, tape.coordinates[j] - held.centre[k], held.rates[k])
        add(work.pull, held.centre[k] - tape.coordinates[j], held.coupling[k])
    for i in range(size):
        work.boost[i] = math.exp(work.boost[i])
        work.pull[i] *= work.boost[i]
    for t, i in enumerate(lifting.row):
        work.lift[lifting.column[t], i] = work.boost[i] * tape.values[lifting.factor[t]]

    copy(held.weights, work.weighted)
    by_triangle(f, TIMES_TRIANGLE, f.R, f.N, work.lift, work.weighted)
    copy(work.weighted, work.factor)
    by_triangle(f, TIMES_TRIANGLE, f.L, f.T, work.lift, work.factor)
    for j in range(size):
        add(work.factor[j], 1.0, held.fixed_precision[j, :size])
        work.mean[j] = dot(work.lift[j], work.pull) - held.fixed_precision[j, size]
    for t, i in enumerate(prior.row):
        entry = prior.weight[t] * tape.values[prior.factor[t]]
        if prior.column[t] < size:
            work.factor[i, prior.column[t]] += entry
        else:
            work.mean[i] -= entry
    tape.log_f[0] -= factorise(f, work.factor)
    solve_lower(work.factor, work.mean, 0.0)


@loop
def colour_dense(
    order: int, held: DenseMap, f: Library, work: DenseWork, tape: Tape, u: np.ndarray
) -> None:
    _prepare(held, f, work, tape)
    if order == INVERSE:
        _whiten(held, work, tape, u)
        return
    for i in range(len(u)):
        work.white[i] = work.moved[i] = work.mean[i] + u[i]
    solve_upper(work.factor, work.moved, 0.0)
    for i, j in enumerate(held.coordinate):
        tape.coordinates[j] = work.moved[i]


@loop
def _whiten(held: DenseMap, work: DenseWork, tape: Tape, u: np.ndarray) -> None:
    for i, j in enumerate(held.coordinate):
        work.moved[i] = tape.coordinates[j]
    for j in range(len(u)):
        u[j] = dot(work.factor[j, j:], work.moved[j:]) - work.mean[j]


@loop
def colour_dense_back(
    held: DenseMap, f: Library, work: DenseWork, tape: Tape, gradient: np.ndarray
) -> None:
    """The gradient in the effects' u, and their share of that in the values and the head."""
    lifting, prior, size, n = held.lifting, held.prior, len(gradient), f.order
    twice, by_lift, by_right = work.by_precision, work.by_lift, work.moved
    for i, j in enumerate(held.coordinate):
        gradient[i] = tape.gradient[j]
    solve_lower(work.factor, gradient, 0.0)
    copy(gradient, by_right)
    solve_upper(work.factor, by_right, 0.0)
    # Twice the derivative in LL' is L'⁻¹ML⁻¹, where M mirrors the lower triangle of L' times L's.
    for i in range(size):
        for j in range(i + 1):
            twice[i, j] = twice[j, i] = -work.white[i] * gradient[j] - gradient[i] * work.mean[j]
        twice[i, i] -= 1.0
    by_triangle(f, OVER_TRIANGLE, f.L, f.T, work.factor, twice)
    by_triangle(f, OVER_TRIANGLE, f.R, f.N, work.factor, twice)
    fortran(
        f.address[TIMES],
        (f.N, f.N, n, n, n, f.one, work.weighted, n, twice, n, f.zero, by_lift, n),
    )

    for t, i in enumerate(prior.row):
        slope = 0.5 * twice[i, prior.column[t]] if prior.column[t] < size else -by_right[i]
        tape.adjoint[prior.factor[t]] += prior.weight[t] * slope
    work.by_pull[:] = work.by_boost[:] = 0.0
    for t, i in enumerate(lifting.row):
        j = lifting.column[t]
        slope = by_lift[j, i] + work.pull[i] * by_right[j]
        tape.adjoint[lifting.factor[t]] += slope * work.boost[i]
        work.by_boost[i] += (slope + work.pull[i] * by_right[j]) * work.lift[j, i]
        work.by_pull[i] += work.lift[j, i] * by_right[j] * work.boost[i]
    for k, j in enumerate(held.coupled):
        tape.gradient[j] += dot(work.by_boost, held.rates[k]) - dot(work.by_pull, held.coupling[k])
