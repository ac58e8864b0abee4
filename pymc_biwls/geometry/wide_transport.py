"""The effects' whole conditional in a wide design, factored through the rows at each gradient.

Where the effects can take up nearly all the noise, the rows pin them far more tightly than a held
factor can follow the scales. With R'R for their weights, c for the working residuals, and B for R
times the scales over the noise, the standardised effects are

    w = u + B'L'⁻¹(L⁻¹c - (L + I)⁻¹Bu)        LL' = I + BB'

That is Andrews's square root of the covariance (I + B'B)⁻¹, and its determinant is that of L⁻¹.
"""

import math
from typing import NamedTuple

import numpy as np

from pymc_biwls.density.leaves import Leaves
from pymc_biwls.density.stages import Tape
from pymc_biwls.geometry.lapack import (
    OVER_TRIANGLE,
    SQUARE,
    TIMES_TRIANGLE,
    Library,
    by_triangle,
    factorise,
    fortran,
    library,
    solve_lower,
    solve_upper,
)
from pymc_biwls.native.routine import GRADIENT, INVERSE, ORDER, Routine, bind, copy, loop
from pymc_biwls.native.vector_math import add, add_dots, add_multiples, clear, dot, sum_of_logs
from pymc_biwls.regression import Effects


class WideMap(NamedTuple):
    """An effect is `prior_mean + prior_sd * w`."""

    prior_mean: np.ndarray
    prior_sd: np.ndarray
    root: np.ndarray
    """(effects, rows): R', times each `prior_sd`."""
    residuals: np.ndarray
    head: np.ndarray
    head_centre: np.ndarray
    coupling: np.ndarray
    """(head, rows): the slopes of minus the residuals."""
    rates: np.ndarray
    """The slopes of minus the log of the noise, in the head."""

    def routines(self, leaves: Leaves, u: np.ndarray, gradient: np.ndarray) -> list[Routine]:
        """From the effects' `u` to the tape or back, and from the tape to `gradient`."""
        size, rows = self.root.shape
        matrices = np.zeros((size, rows)), *np.zeros((2, rows, rows))
        work = WideWork._make([*matrices, *np.zeros((4, size)), *np.zeros((6, rows)), np.zeros(1)])
        shared = leaves.effects, self, library(rows), work, leaves.tape, u
        return [bind(colour_wide, ORDER, *shared), bind(colour_wide_back, *shared, gradient)]


class WideWork(NamedTuple):
    scaled: np.ndarray
    """B', until the way back overwrites it"""
    factor: np.ndarray
    twice: np.ndarray
    scales: np.ndarray
    moved: np.ndarray
    """w - u, over the `scales`"""
    by_w: np.ndarray
    by_scales: np.ndarray
    residuals: np.ndarray
    mean: np.ndarray
    """L⁻¹c"""
    taken: np.ndarray
    """(L + I)⁻¹Bu"""
    by_mean: np.ndarray
    by_taken: np.ndarray
    spare: np.ndarray
    boost: np.ndarray


@loop
def _times(matrix: np.ndarray, x: np.ndarray, result: np.ndarray) -> None:
    clear(result)
    add_dots(matrix, (0, len(result)), (0, len(x)), x, result)


@loop
def _times_transposed(matrix: np.ndarray, x: np.ndarray, result: np.ndarray) -> None:
    clear(result)
    add_multiples(matrix, (0, len(x)), (0, len(result)), x, result)


@loop
def _prepare(effects: Effects, held: WideMap, f: Library, work: WideWork, tape: Tape) -> None:
    """All that is free of u, with the log Jacobian of w."""
    log_boost = 0.0
    copy(held.residuals, work.residuals)
    for k, j in enumerate(held.head):
        deviation = tape.coordinates[j] - held.head_centre[k]
        log_boost += held.rates[k] * deviation
        add(work.residuals, -deviation, held.coupling[k])
    work.boost[0] = boost = math.exp(log_boost)
    for i in range(len(work.scales)):
        work.scales[i] = scale = boost * tape.values[effects.scale[i]]
        source, target = held.root[i], work.scaled[i]
        for k in range(len(target)):
            target[k] = scale * source[k]
    n, f.width[0] = f.order, len(work.scales)
    fortran(
        f.address[SQUARE], (f.L, f.N, n, f.width, f.one, work.scaled, n, f.zero, work.factor, n)
    )
    for k in range(len(work.mean)):
        work.factor[k, k] += 1.0
        work.mean[k] = boost * work.residuals[k]
    tape.log_f[0] -= factorise(f, work.factor)
    solve_lower(work.factor, work.mean, 0.0)


@loop
def colour_wide(
    order: int,
    effects: Effects,
    held: WideMap,
    f: Library,
    work: WideWork,
    tape: Tape,
    u: np.ndarray,
) -> None:
    _prepare(effects, held, f, work, tape)
    if order != GRADIENT:
        tape.log_f[0] += sum_of_logs(held.prior_sd)
    copy(work.mean, work.spare)
    if order != INVERSE:
        _times_transposed(work.scaled, u, work.taken)
        solve_lower(work.factor, work.taken, 1.0)
        add(work.spare, -1.0, work.taken)
    solve_upper(work.factor, work.spare, 0.0)
    _times(held.root, work.spare, work.moved)
    for i, j in enumerate(effects.coordinate):
        shift = held.prior_mean[i] + held.prior_sd[i] * work.scales[i] * work.moved[i]
        if order == INVERSE:
            u[i] = (tape.coordinates[j] - shift) / held.prior_sd[i]
        else:
            tape.coordinates[j] = shift + held.prior_sd[i] * u[i]
    if order == INVERSE:  # the square root's inverse is I + B'(L' + I)⁻¹B
        _times_transposed(work.scaled, u, work.spare)
        solve_upper(work.factor, work.spare, 1.0)
        _times(work.scaled, work.spare, work.moved)
        add(u, 1.0, work.moved)


@loop
def colour_wide_back(
    effects: Effects,
    held: WideMap,
    f: Library,
    work: WideWork,
    tape: Tape,
    u: np.ndarray,
    gradient: np.ndarray,
) -> None:
    """The gradient in the effects' u, and their share of that in the scales and the head."""
    mean, taken, by_mean, by_taken = work.mean, work.taken, work.by_mean, work.by_taken
    for i, j in enumerate(effects.coordinate):
        work.by_w[i] = tape.gradient[j] * held.prior_sd[i]
    _times_transposed(work.scaled, work.by_w, by_mean)
    solve_lower(work.factor, by_mean, 0.0)
    copy(by_mean, by_taken)
    solve_upper(work.factor, by_taken, 1.0)  # minus the derivative in Bu
    _times(held.root, by_taken, work.by_scales)

    # Twice the derivative in LL' is L'⁻¹ML⁻¹, where M mirrors the lower triangle of L' times L's.
    twice = work.twice
    for i in range(len(mean)):
        for j in range(i + 1):
            twice[i, j] = twice[j, i] = (
                (taken[i] - mean[i]) * by_mean[j]
                + by_mean[i] * (taken[j] - mean[j])
                - by_taken[i] * taken[j]
            )
        twice[i, i] -= 1.0
    by_triangle(f, OVER_TRIANGLE, f.L, f.T, work.factor, twice)
    by_triangle(f, OVER_TRIANGLE, f.R, f.N, work.factor, twice)
    for i in range(len(mean)):  # a quadratic form needs one triangle, and so half the work
        twice[i, i] *= 0.5
    by_triangle(f, TIMES_TRIANGLE, f.L, f.N, twice, work.scaled)

    by_log_boost, boost = 0.0, work.boost[0]
    for i in range(len(u)):
        gradient[i] = work.by_w[i] - work.scales[i] * work.by_scales[i]
        slope = 2 * dot(held.root[i], work.scaled[i])
        slope += work.moved[i] * work.by_w[i] - work.by_scales[i] * u[i]
        tape.by_scale[i] += boost * slope
        by_log_boost += work.scales[i] * slope
    solve_upper(work.factor, by_mean, 0.0)
    by_log_boost += boost * dot(by_mean, work.residuals)
    for k, j in enumerate(held.head):
        tape.gradient[j] += held.rates[k] * by_log_boost - boost * dot(held.coupling[k], by_mean)
