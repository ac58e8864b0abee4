"""A hyperbola for each skewed coordinate of the head, under which it is nearly Normal.

The log of a scale that may be zero has one long tail and one steep side. The metric is linear in y:

    coordinate = level + slope·d + bend·√(d² + width²)        d = y - knee

Its slope is bounded above and below, so no tail becomes heavier than a constant stretch makes it.
"""

import math
from typing import NamedTuple

import numpy as np

from pymc_biwls.density.stages import Tape
from pymc_biwls.native.routine import loop


class Warp(NamedTuple):
    coordinate: np.ndarray = np.zeros(0, dtype=int)
    shapes: np.ndarray = np.zeros((0, 5))
    """Rows of level, slope, bend, knee and width."""

    def undone(self, coordinates: np.ndarray) -> np.ndarray:
        """With y for each warped one of the coordinates, which lie along the last axis."""
        if not len(self.coordinate):
            return coordinates
        (level, slope, bend, knee, width), result = self.shapes.T, coordinates.copy()
        rise, square = coordinates[..., self.coordinate] - level, slope**2 - bend**2
        root = np.hypot(rise, np.sqrt(square) * width)
        result[..., self.coordinate] = knee + (slope * rise - bend * root) / square
        return result


@loop
def apply_warp(warp: Warp, notes: np.ndarray, tape: Tape) -> None:
    """From y to the coordinates. `notes` get each one's slope, and the slope of its log."""
    for k, j in enumerate(warp.coordinate):
        level, slope, bend, knee, width = warp.shapes[k]
        d = tape.coordinates[j] - knee
        root = math.sqrt(d * d + width * width)
        tape.coordinates[j] = level + slope * d + bend * root
        notes[k, 0] = slope + bend * d / root
        notes[k, 1] = bend * width * width / (root * root * root * notes[k, 0])


@loop
def add_warp_jacobian(warp: Warp, notes: np.ndarray, tape: Tape) -> None:
    for k in range(len(warp.coordinate)):
        tape.log_f[0] += math.log(notes[k, 0])


@loop
def apply_warp_back(warp: Warp, notes: np.ndarray, tape: Tape) -> None:
    for k, j in enumerate(warp.coordinate):
        tape.gradient[j] = tape.gradient[j] * notes[k, 0] + notes[k, 1]
