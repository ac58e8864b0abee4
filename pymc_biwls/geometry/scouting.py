"""See where a start leads, by L-BFGS in compiled code.

Most starts lead to a mode that is known. A climb by IWLS would find that out in Python, with a new
metric for each step.
"""

import math
from typing import NamedTuple

import numpy as np

from pymc_biwls.density.stages import assign
from pymc_biwls.geometry.whitening import Point, Whitened
from pymc_biwls.native.routine import VALUE, bind, call, copy, loop
from pymc_biwls.native.vector_math import add, dot

_MEMORY = 12  # steps
_LEVEL = 1e-3  # the squared length of a gradient, in the metric, at which a summit is reached
_ARMIJO = 1e-4


class Trail(NamedTuple):
    steps: np.ndarray
    changes: np.ndarray
    """In minus the gradient."""
    shares: np.ndarray
    direction: np.ndarray


def scouted(whitened: Whitened, start: Point, passes: int, home: float = 0.0) -> Point:
    """The highest point that some `passes` reach, or the first whose u is shorter than `home`."""
    here = start.copy()
    if here.height > -np.inf:
        size, halt = len(here.u), whitened.density.halt
        steps, changes = np.zeros((2, _MEMORY, size))
        trail = Trail(steps, changes, np.zeros(_MEMORY), np.zeros(size))
        handle, limits = np.array([whitened.routine.handle]), np.array([passes, home**2], float)
        routine = bind(_ascend, handle, halt.flag, limits, here, whitened.point, trail)
        halt.watch(routine, passes * whitened.density.work)
    return here


@loop
def _find_direction(trail: Trail, made: int, gradient: np.ndarray) -> None:
    steps, changes, shares, direction = trail
    copy(gradient, direction)
    for age in range(min(made, _MEMORY)):
        k = (made - 1 - age) % _MEMORY
        shares[k] = dot(steps[k], direction) / dot(steps[k], changes[k])
        add(direction, -shares[k], changes[k])
    if made:
        k = (made - 1) % _MEMORY
        scale = dot(steps[k], changes[k]) / dot(changes[k], changes[k])
        for j in range(len(direction)):
            direction[j] *= scale
    for age in range(min(made, _MEMORY) - 1, -1, -1):
        k = (made - 1 - age) % _MEMORY
        add(direction, shares[k] - dot(changes[k], direction) / dot(steps[k], changes[k]), steps[k])


@loop
def _ascend(
    density: np.ndarray,
    halted: np.ndarray,
    limits: np.ndarray,
    here: Point,
    there: Point,
    trail: Trail,
) -> None:
    passes = made = 0
    length = 1.0
    while dot(here.gradient, here.gradient) > _LEVEL and dot(here.u, here.u) >= limits[1]:
        _find_direction(trail, made, here.gradient)
        direction = trail.direction
        # A step as long as the way home could leave the start's own basin.
        length = min(length, 0.5 * math.sqrt((1 + dot(here.u, here.u)) / dot(direction, direction)))
        slope = dot(direction, here.gradient)
        while True:
            passes += 1
            if passes > limits[0] or halted[0]:
                return
            copy(here.u, there.u)
            add(there.u, length, direction)
            call(density[0], VALUE)
            gain, square = there.log_f[0] - here.log_f[0], dot(there.gradient, there.gradient)
            if _ARMIJO * length * slope <= gain < math.inf and square < math.inf:
                break
            length *= 0.3
        is_concave = dot(direction, there.gradient) < 0.99 * slope
        if is_concave:
            step, change = trail.steps[made % _MEMORY], trail.changes[made % _MEMORY]
            for j in range(len(step)):
                step[j], change[j] = there.u[j] - here.u[j], here.gradient[j] - there.gradient[j]
            made += 1
        length = 1.0 if is_concave else 4 * length
        assign(here, there)
