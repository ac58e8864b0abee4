"""The compiled loop that runs the kernel's graphs, draw after draw, for any model."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymc_biwls.engine import kernel
from pymc_biwls.engine.batch import STATISTICS
from pymc_biwls.engine.row_pass import GRADIENT, VALUE
from pymc_biwls.native.routine import Halt, Routine, call, interruptibly, loop, source_digest
from pymc_biwls.native.scalar_code import jit_formula

_LOST = 1e6  # a squared speed per coordinate that no accepted path reaches
_DIVERGENT = 1000.0  # a path's error in energy from which it is reported, as PyMC's NUTS does
_LONG = 1e9  # work for which Ctrl-C would have to wait a quarter of a second


class Point(NamedTuple):
    """A state of the chain. The density routine reads `u` and fills in the rest."""

    u: np.ndarray
    gradient: np.ndarray
    coordinates: np.ndarray
    log_f: np.ndarray
    """Two numbers: the log density of the coordinates, and the log Jacobian from u to them."""

    @classmethod
    def zeros(cls, size: int) -> "Point":
        return cls(np.zeros(size), np.zeros(size), np.zeros(size), np.zeros(2))


class Transitions:
    """Room for up to `capacity` draws, and the routine that makes them.

    Before a call, fill `noise` and `plan` (angle, sub-steps, log of a uniform) with one row for
    each transition. Every `repeats`-th state is recorded.
    """

    def __init__(
        self,
        state: Point,
        proposed: Point,
        wanted: np.ndarray,
        halt: Halt,
        head: int,
        capacity: int,
    ) -> None:
        size = len(state.u)
        self.noise, self.plan = np.empty((capacity, size)), np.empty((capacity, 3))
        self.coordinates = np.empty((capacity, size))
        self.head_gradients = np.empty((capacity, head))
        self.statistics = np.empty((capacity, len(STATISTICS)))
        self._settings = np.zeros(3, dtype=np.int64)
        self._halt = halt
        arrays = [self._settings, wanted, halt.flag, *state, *proposed, self.noise, self.plan]
        arrays += [self.coordinates, self.head_gradients, self.statistics]
        key = source_digest(__file__, kernel.__file__)
        self._routine = Routine("transitions", key, _build, arrays)

    def __call__(self, density: Routine, draws: int, repeats: int, work: float = np.inf) -> None:
        self._settings[:] = density.handle, draws, repeats
        if work > _LONG:
            interruptibly(self._routine, self._halt)
        else:
            self._routine(work)
        self._halt.check()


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
        density: int,
        wanted: np.ndarray,
        halted: np.ndarray,
        u: np.ndarray,
        v: np.ndarray,
        gradient: np.ndarray,
        angle: float,
        substeps: int,
    ) -> tuple[float, float, int]:
        """Returns the log densities of the first and last v, and the sub-steps taken."""
        cos, sin, tan_half = math.cos(angle), math.sin(angle), math.tan(angle / 2)
        log_q_forward = log_q_reverse = 0.0
        for j in range(len(u)):
            log_q_forward += log_noise_density(v[j])
        for substep in range(1, substeps + 1):
            for j in range(len(u)):
                u[j], v[j] = rotate(u[j], kick(u[j], v[j], gradient[j], tan_half), cos, sin)
            wanted[0] = VALUE if substep == substeps else GRADIENT
            call(density)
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
        settings: np.ndarray,
        wanted: np.ndarray,
        halted: np.ndarray,
        state_u: np.ndarray,
        state_gradient: np.ndarray,
        state_coordinates: np.ndarray,
        state_log_f: np.ndarray,
        u: np.ndarray,
        gradient: np.ndarray,
        coordinates: np.ndarray,
        log_f: np.ndarray,
        noise: np.ndarray,
        plan: np.ndarray,
        draws: np.ndarray,
        head_gradients: np.ndarray,
        statistics: np.ndarray,
    ) -> None:
        density, repeats = settings[0], settings[2]
        for draw in range(settings[1]):
            accept, accepted, substeps, failures, diverged, energy = 0.0, 0.0, 0, 0, False, 0.0
            for i in range(draw * repeats, (draw + 1) * repeats):
                if halted[0]:
                    return
                _copy(state_u, u)
                _copy(state_gradient, gradient)
                log_q_forward, log_q_reverse, taken = follow_path(
                    density, wanted, halted, u, noise[i], gradient, plan[i, 0], int(plan[i, 1])
                )
                substeps += taken
                energy = -(state_log_f[0] + state_log_f[1] + log_q_forward)
                if log_q_reverse == -math.inf:
                    diverged = True
                    continue
                log_ratio = log_hastings_ratio(
                    state_log_f[0] + state_log_f[1],
                    log_f[0] + log_f[1],
                    log_q_forward,
                    log_q_reverse,
                )
                diverged |= not -_DIVERGENT < log_ratio < math.inf
                if not abs(log_ratio) < math.inf:
                    failures += 1
                    continue
                accept += math.exp(min(log_ratio, 0.0))
                if plan[i, 2] < log_ratio:
                    accepted += 1
                    energy -= log_ratio
                    _copy(u, state_u)
                    _copy(gradient, state_gradient)
                    _copy(coordinates, state_coordinates)
                    _copy(log_f, state_log_f)
            _copy(state_coordinates, draws[draw])
            _copy(state_gradient, head_gradients[draw])
            row = statistics[draw]
            row[0], row[1], row[2] = accept / repeats, accepted / repeats, substeps
            row[3], row[4], row[5] = failures, diverged, energy

    return run
