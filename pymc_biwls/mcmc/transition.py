"""The compiled loop that runs the kernel's graphs, draw after draw, for any model."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymc_biwls.geometry.whitening import Point, Whitened
from pymc_biwls.mcmc import kernel
from pymc_biwls.mcmc.batch import Batch
from pymc_biwls.native.routine import GRADIENT, VALUE, Routine, call, loop, source_digest
from pymc_biwls.native.scalar_code import jit_formula

_LOST = 1e6  # a squared speed per coordinate that no accepted path reaches
_DIVERGENT = 1000.0  # a path's error in energy from which it is reported, as PyMC's NUTS does


class Plan(NamedTuple):
    """All that is random in some transitions, one row for each."""

    noise: np.ndarray
    angle: np.ndarray
    substeps: np.ndarray
    log_uniform: np.ndarray


def run_transitions(whitened: Whitened, state: Point, plan: Plan, repeats: int = 1) -> Batch:
    """Move `state` by `plan`, whose noise is used up, and record every `repeats`-th state."""
    density, halt = whitened.density, whitened.density.halt
    batch = Batch.empty(len(plan.noise) // repeats, len(state.u), len(density.structure.head))
    arguments = np.array([whitened.routine.handle]), halt.flag, state, whitened.point, plan, batch
    routine = Routine("transitions", source_digest(__file__, kernel.__file__), _build, arguments)
    halt.watch(routine, plan.substeps.sum() * density.work)
    return batch


@loop
def _copy(source: np.ndarray, destination: np.ndarray) -> None:
    for j in range(len(destination)):
        destination[j] = source[j]


def _build() -> Callable:
    kick, rotate = jit_formula(kernel.kick), jit_formula(kernel.rotate)
    log_noise_density = jit_formula(kernel.log_noise_density)
    log_hastings_ratio = jit_formula(kernel.log_hastings_ratio)

    @loop
    def follow_path(
        density: int, halted: np.ndarray, point: Point, v: np.ndarray, angle: float, substeps: int
    ) -> tuple[float, float, int]:
        """Returns the log densities of the first and last v, and the sub-steps taken."""
        u, gradient = point.u, point.gradient
        cos, sin, tan_half = math.cos(angle), math.sin(angle), math.tan(angle / 2)
        log_q_forward = log_q_reverse = 0.0
        for j in range(len(u)):
            log_q_forward += log_noise_density(v[j])
        for substep in range(1, substeps + 1):
            for j in range(len(u)):
                u[j], v[j] = rotate(u[j], kick(u[j], v[j], gradient[j], tan_half), cos, sin)
            call(density, VALUE if substep == substeps else GRADIENT)
            log_q_reverse = 0.0
            for j in range(len(u)):
                v[j] = kick(u[j], v[j], gradient[j], tan_half)
                log_q_reverse += log_noise_density(v[j])
            # The reversed path meets the same speeds, so giving up here is symmetric.
            if substep < substeps and (halted[0] or not log_q_reverse > -_LOST * len(u)):
                return log_q_forward, -math.inf if log_q_reverse < 0 else math.nan, substep
        return log_q_forward, log_q_reverse, substeps

    @loop
    def run(
        density: np.ndarray, halted: np.ndarray, here: Point, there: Point, plan: Plan, batch: Batch
    ) -> None:
        repeats = len(plan.noise) // len(batch.coordinates)
        for draw, row in enumerate(batch.statistics):
            accept, accepted, substeps, failures, diverged, energy = 0.0, 0.0, 0, 0, False, 0.0
            for i in range(draw * repeats, (draw + 1) * repeats):
                if halted[0]:
                    return
                _copy(here.u, there.u)
                _copy(here.gradient, there.gradient)
                forward, reverse, taken = follow_path(
                    density[0], halted, there, plan.noise[i], plan.angle[i], plan.substeps[i]
                )
                substeps += taken
                energy = -(here.log_f[0] + forward)
                if reverse == -math.inf:
                    diverged = True
                    continue
                log_ratio = log_hastings_ratio(here.log_f[0], there.log_f[0], forward, reverse)
                diverged |= not -_DIVERGENT < log_ratio < math.inf
                if not abs(log_ratio) < math.inf:
                    failures += 1
                    continue
                accept += math.exp(min(log_ratio, 0.0))
                if plan.log_uniform[i] < log_ratio:
                    accepted += 1
                    energy -= log_ratio
                    for field in range(len(here)):
                        _copy(there[field], here[field])
            _copy(here.coordinates, batch.coordinates[draw])
            _copy(here.gradient, batch.head_gradients[draw])
            row[0], row[1], row[2] = accept / repeats, accepted / repeats, substeps
            row[3], row[4], row[5] = failures, diverged, energy

    return run
