"""A hyperbola for each skewed coordinate, under which it is nearly Normal.

The log of a scale that may be zero has one long tail and one steep side. The metric is linear in y:

    coordinate = level + slope·d + bend·√(d² + width²)        d = y - knee

Its slope is bounded above and below, so no tail becomes heavier than a constant stretch makes it.
"""

import math
from typing import NamedTuple

import numpy as np

from pymc_biwls.density.stages import Tape
from pymc_biwls.native.routine import loop
from pymc_biwls.native.vector_math import sum_of_logs


class Warp(NamedTuple):
    coordinate: np.ndarray = np.zeros(0, dtype=int)
    shapes: np.ndarray = np.zeros((5, 0))
    """Rows of level, slope, bend, knee and width."""

    def with_shapes(self, shapes: dict) -> Warp:
        """With those of some more coordinates, or new ones for the same."""
        shapes = dict(zip(self.coordinate, self.shapes.T, strict=True)) | shapes
        return Warp(
            np.array([*shapes], dtype=int), np.reshape([*shapes.values()], (-1, 5)).T.copy()
        )

    def undone(self, coordinates: np.ndarray) -> np.ndarray:
        """With y for each warped one of the coordinates, which lie along the last axis."""
        if not len(self.coordinate):
            return coordinates
        (level, slope, bend, knee, width), result = self.shapes, coordinates.copy()
        rise, square = coordinates[..., self.coordinate] - level, slope**2 - bend**2
        root = np.hypot(rise, np.sqrt(square) * width)
        result[..., self.coordinate] = knee + (slope * rise - bend * root) / square
        return result


@loop
def apply_warp(warp: Warp, notes: np.ndarray, tape: Tape) -> None:
    """From y to the coordinates. `notes` get those, their slopes, and the slopes of their logs."""
    shapes = warp.shapes
    for k, j in enumerate(warp.coordinate):
        notes[0, k] = tape.coordinates[np.uint64(j)] - shapes[3, k]
    for k in range(len(warp.coordinate)):
        level, slope, bend, width = shapes[0, k], shapes[1, k], shapes[2, k], shapes[4, k]
        d = notes[0, k]
        square = d * d + width * width
        root = math.sqrt(square)
        rise = slope * root + bend * d
        notes[0, k] = level + slope * d + bend * root
        notes[1, k], notes[2, k] = rise / root, bend * width * width / (square * rise)
    for k, j in enumerate(warp.coordinate):
        tape.coordinates[np.uint64(j)] = notes[0, k]


@loop
def add_warp_jacobian(warp: Warp, notes: np.ndarray, tape: Tape) -> None:
    tape.log_f[0] += sum_of_logs(notes[1])


@loop
def apply_warp_back(warp: Warp, notes: np.ndarray, tape: Tape) -> None:
    for k, j in enumerate(warp.coordinate):
        tape.gradient[j] = tape.gradient[j] * notes[1, k] + notes[2, k]
