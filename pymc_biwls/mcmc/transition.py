"""The compiled loop that runs the kernel's graphs, draw after draw, for any model."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymc_biwls.density import stages
from pymc_biwls.density.stages import assign
from pymc_biwls.geometry.whitening import Point, Whitened
from pymc_biwls.mcmc import kernel, row_test
from pymc_biwls.mcmc.batch import Batch
from pymc_biwls.mcmc.leaps import Leaps
from pymc_biwls.mcmc.row_test import ACCEPT, BEGIN, JUDGE, RowTest
from pymc_biwls.native.routine import (
    GRADIENT,
    VALUE,
    Routine,
    call,
    copy,
    loop,
    source_digest,
    summing,
)
from pymc_biwls.native.scalar_code import jit_formula

_LOST = 1e6  # a squared speed per coordinate that no accepted path reaches
_DIVERGENT = 1000.0  # a path's error in energy from which it is reported, as PyMC's NUTS does


class Plan(NamedTuple):
    """All that is random in some transitions, one row for each."""

    noise: np.ndarray
    angle: np.ndarray
    substeps: np.ndarray
    log_uniform: np.ndarray
    retries: np.ndarray
    """How often a path may be cut twice as finely."""
    leaps: Leaps = Leaps()
    offers: np.ndarray = np.zeros((0, 2, 1))
    """A leap for before each path and one for after it, which keeps the whole reversible."""


class Guidance(NamedTuple):
    """A guide's handle and stride, and its arrays. A stride of 1 needs no guide."""

    settings: np.ndarray
    u: np.ndarray
    force: np.ndarray


class Path(NamedTuple):
    """A density's handle, and the point and velocity that move under it."""

    density: np.ndarray
    guidance: Guidance
    halted: np.ndarray
    point: Point
    v: np.ndarray


class LightTerm(NamedTuple):
    """The handle of a `RowTest`, or 0 if there is none, and the log ratio that it adds to."""

    handle: np.ndarray
    log_ratio: np.ndarray


def run_transitions(
    whitened: Whitened,
    state: Point,
    plan: Plan,
    repeats: int = 1,
    test: RowTest | None = None,
    guide: tuple[Whitened, int] | None = None,
) -> Batch:
    """Move `state` by `plan`, whose noise is used up, and record every `repeats`-th state.

    A `guide` is a cheaper density and the number of sub-steps to a full pass.
    """
    density, halt = whitened.density, whitened.density.halt
    fitted = len(state.u) - len(density.structure.effects.coordinate)
    batch = Batch.empty(len(plan.noise) // repeats, len(state.u), fitted)
    light = LightTerm(np.zeros(1, dtype=int), np.zeros(1))
    if test:
        light = LightTerm(np.array([test.routine.handle]), test.log_ratio)
        density.multipliers_at(state.coordinates)
        test.routine(BEGIN, work=0)
    handle = np.array([whitened.routine.handle])
    inner, stride = guide or (whitened, 1)
    guidance = Guidance(np.array([inner.routine.handle, stride]), *inner.point[:2])
    path = Path(handle, guidance, halt.flag, whitened.point, np.empty_like(state.u))
    arguments = path, light, state, state.copy(), plan, batch
    key = source_digest(__file__, kernel.__file__, stages.__file__, row_test.__file__)
    work = plan.substeps.sum() * density.work + len(plan.noise) * density.layout.test_work
    halt.watch(Routine("transitions", key, _build, arguments), work)
    if test:
        test.check()
    return batch


def _build() -> Callable:
    kick, rotate = jit_formula(kernel.kick), jit_formula(kernel.rotate)
    log_noise_density = jit_formula(kernel.log_noise_density)
    log_hastings_ratio = jit_formula(kernel.log_hastings_ratio)
    impulse, is_accurate = jit_formula(kernel.impulse), jit_formula(kernel.is_accurate)
    is_irreversible = jit_formula(kernel.is_irreversible)
    leap_density = jit_formula(kernel.leap_density)

    @summing
    def log_q(v: np.ndarray) -> float:
        total = 0.0
        for j in range(len(v)):
            total += log_noise_density(v[j])
        return total

    @loop
    def find_force(guidance: Guidance, point: Point, is_exact: bool) -> None:
        """Without a guide, `force` is the point's own gradient."""
        (guide, stride), force = guidance.settings, guidance.force
        if stride > 1:
            copy(point.u, guidance.u)
            call(guide, GRADIENT)
            for j in range(len(force) * is_exact):
                force[j] = impulse(point.gradient[j], force[j], 1.0 * stride)

    @loop
    def follow(
        path: Path, start: Point, noise: np.ndarray, angle: float, substeps: int
    ) -> tuple[float, int]:
        """Returns the log Hastings ratio, which is NaN where it fails, and the sub-steps taken."""
        density, guidance, halted, point, v = path
        u, gradient, stride = point.u, guidance.force, guidance.settings[1]
        cos, sin, tan_half = math.cos(angle), math.sin(angle), math.tan(angle / 2)
        copy(start.u, u)
        copy(start.gradient, point.gradient)
        copy(noise, v)
        find_force(guidance, point, True)
        forward = reverse = log_q(v)
        for substep in range(1, substeps + 1):
            for j in range(len(u)):
                u[j], v[j] = rotate(u[j], kick(u[j], v[j], gradient[j], tan_half), cos, sin)
            is_exact = substep % stride == 0
            if is_exact:
                call(density[0], VALUE if substep == substeps else GRADIENT)
            find_force(guidance, point, is_exact)
            for j in range(len(u)):
                v[j] = kick(u[j], v[j], gradient[j], tan_half)
            reverse = log_q(v)
            # The reversed path meets the same speeds, so giving up here is symmetric.
            if substep < substeps and (halted[0] or not reverse > -_LOST * len(u)):
                return -math.inf if reverse < 0 else math.nan, substep
        log_ratio = log_hastings_ratio(start.log_f[0], point.log_f[0], forward, reverse)
        return log_ratio if abs(log_ratio) < math.inf else math.nan, substeps

    @loop
    def propose(path: Path, here: Point, end: Point, plan: Plan, i: int) -> tuple:
        """The log ratios of the first path and of the first accurate one, and the sub-steps.

        Also whether the way back would be cut as finely, without which no move is reversible.
        """
        noise, level, substeps = plan.noise[i], 0, 0
        first = log_ratio = math.nan
        for level in range(plan.retries[i] + 1):
            cut = plan.angle[i] / (1 << level), plan.substeps[i] << level
            log_ratio, taken = follow(path, here, noise, *cut)
            first, substeps = first if level else log_ratio, substeps + taken
            if is_accurate(log_ratio):
                break
        if not (level and log_ratio > -_DIVERGENT):
            return first, log_ratio, substeps, True
        assign(end, path.point)
        for j in range(len(noise)):
            noise[j] = -path.v[j]
        for coarser in range(level):
            cut = plan.angle[i] / (1 << coarser), plan.substeps[i] << coarser
            back, taken = follow(path, end, noise, *cut)
            substeps += taken
            if is_irreversible(back):
                return first, log_ratio, substeps, False
        copy(end.u, path.point.u)
        call(path.density[0], VALUE)
        return first, log_ratio, substeps, True

    @summing
    def log_leap_density(leaps: Leaps, u: np.ndarray) -> float:
        total = 0.0
        for k in range(len(leaps.centres)):
            square = 0.0
            for j in range(len(leaps.places)):
                distance = (u[leaps.places[j]] - leaps.centres[k, j]) / leaps.widths[j]
                square += distance * distance
            total += leap_density(square, 1.0 * len(leaps.places))
        return math.log(total)

    @loop
    def leap(path: Path, here: Point, leaps: Leaps, offer: np.ndarray) -> None:
        there = path.point
        copy(here.u, there.u)
        for j, place in enumerate(leaps.places):
            there.u[place] = offer[j]
        call(path.density[0], VALUE)
        forward, reverse = log_leap_density(leaps, there.u), log_leap_density(leaps, here.u)
        log_ratio = log_hastings_ratio(here.log_f[0], there.log_f[0], forward, reverse)
        if offer[-1] < log_ratio < math.inf and log_q(there.gradient) > -math.inf:
            assign(here, there)

    @loop
    def run(
        path: Path, light: LightTerm, here: Point, end: Point, plan: Plan, batch: Batch
    ) -> None:
        repeats, test = len(plan.noise) // len(batch.coordinates), light.handle[0]
        for draw, row in enumerate(batch.statistics):
            accept, accepted, substeps, failures, diverged, energy = 0.0, 0.0, 0, 0, False, 0.0
            batch.path_accept[draw, 0] = 0.0
            for i in range(draw * repeats, (draw + 1) * repeats):
                if path.halted[0]:
                    return
                if len(plan.offers):
                    leap(path, here, plan.leaps, plan.offers[i, 0])
                energy = -(here.log_f[0] + log_q(plan.noise[i]))
                first, log_ratio, taken, is_reversible = propose(path, here, end, plan, i)
                substeps += taken
                failures += math.isnan(log_ratio)
                diverged |= not log_ratio > -_DIVERGENT
                if not math.isnan(first):
                    batch.path_accept[draw, 0] += math.exp(min(first, 0.0)) / repeats
                light.log_ratio[0] = log_ratio if is_reversible else math.nan
                if test and light.log_ratio[0] > -math.inf:
                    call(test, JUDGE)
                if light.log_ratio[0] < math.inf:
                    accept += math.exp(min(light.log_ratio[0], 0.0))
                if plan.log_uniform[i] < light.log_ratio[0] < math.inf:
                    accepted += 1
                    energy -= log_ratio
                    if test:
                        call(test, ACCEPT)
                    assign(here, path.point)
                if len(plan.offers):
                    leap(path, here, plan.leaps, plan.offers[i, 1])
                    substeps += 2
            copy(here.coordinates, batch.coordinates[draw])
            copy(here.gradient, batch.head_gradients[draw])
            row[0], row[1], row[2] = accept / repeats, accepted / repeats, substeps
            row[3], row[4], row[5] = failures, diverged, energy

    return run
