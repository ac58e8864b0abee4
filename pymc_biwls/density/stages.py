"""The small steps between the coordinates and the design's columns, and back for the gradient."""

from typing import NamedTuple

import numpy as np

from pymc_biwls.native.routine import VALUE, Routine, bind, call, copy, loop, summing
from pymc_biwls.native.vector_math import clear
from pymc_biwls.regression import Effects
from pymc_biwls.sparse_cholesky import NEXT


class Tape(NamedTuple):
    """What one evaluation works on. It means nothing from one evaluation to the next."""

    coordinates: np.ndarray
    gradient: np.ndarray
    values: np.ndarray
    adjoint: np.ndarray
    """The derivatives in the values."""
    by_scale: np.ndarray
    """The derivatives in each effect's scale, which are yet to be added to those."""
    log_f: np.ndarray


class Quadratic(NamedTuple):
    """In the multipliers of a design's columns, with its slopes and minus its curvature."""

    centre: np.ndarray
    scores: np.ndarray
    gram: np.ndarray


class Moves(NamedTuple):
    """A step in each of some coordinates, one at a time, and the places to `read` after it."""

    coordinates: np.ndarray
    steps: np.ndarray
    read: np.ndarray


@loop
def assign(destination: tuple, source: tuple) -> None:
    for field in range(len(destination)):
        copy(source[field], destination[field])


def on_either_side(
    routine: Routine, tape: Tape, result: np.ndarray, point: np.ndarray, moves: Moves
) -> np.ndarray:
    """(2, moves, read): the `result` of `routine` after each move, and after its reverse."""
    sides = np.empty((2, len(moves.steps), len(moves.read)))
    handle, point = np.array([routine.handle]), np.ascontiguousarray(point)
    bind(_on_either_side, handle, tape.coordinates, result, point, moves, sides)(work=sides.size)
    return sides


@loop
def _on_either_side(
    handle: np.ndarray,
    coordinates: np.ndarray,
    result: np.ndarray,
    point: np.ndarray,
    moves: Moves,
    sides: np.ndarray,
) -> None:
    for side in range(2):
        for k, moved in enumerate(moves.coordinates):
            copy(point, coordinates)
            coordinates[moved] += (1 - 2 * side) * moves.steps[k]
            call(handle[0], VALUE)
            for i, j in enumerate(moves.read):
                sides[side, k, i] = result[j]


@loop
def begin(tape: Tape) -> None:
    size = len(tape.coordinates)
    copy(tape.coordinates, tape.values[:size])
    for array in (tape.values[size:], tape.adjoint, tape.gradient, tape.by_scale):
        clear(array)
    tape.values[size], tape.log_f[0] = 1.0, 0.0


@loop
def multiply(products: np.ndarray, values: np.ndarray) -> None:
    for result, left, right in products:
        values[result] = values[left] * values[right]


@loop
def multiply_back(products: np.ndarray, tape: Tape) -> None:
    for result, left, right in products[::-1]:
        tape.adjoint[left] += tape.adjoint[result] * tape.values[right]
        tape.adjoint[right] += tape.adjoint[result] * tape.values[left]
    for j in range(len(tape.gradient)):
        tape.gradient[j] += tape.adjoint[j]


@loop
def linked(effects: Effects, tape: Tape, i: int) -> float:
    """The part of effect i's coefficient that comes from earlier effects."""
    total = 0.0
    for k in range(effects.link_start[i], effects.link_start[np.uint64(i) + NEXT]):
        total += tape.values[effects.link_scale[k]] * tape.coordinates[effects.link_source[k]]
    return total


@loop
def linked_back(effects: Effects, tape: Tape, i: int, slope: float) -> None:
    for k in range(effects.link_start[i], effects.link_start[np.uint64(i) + NEXT]):
        tape.adjoint[effects.link_scale[k]] += slope * tape.coordinates[effects.link_source[k]]
        tape.gradient[effects.link_source[k]] += slope * tape.values[effects.link_scale[k]]


@loop
def scale_effects(effects: Effects, tape: Tape) -> None:
    for i, j in enumerate(effects.coordinate):
        tape.values[j] = tape.values[effects.scale[i]] * tape.coordinates[j]
    for i in range(len(effects.coordinate) if len(effects.link_source) else 0):
        tape.values[effects.coordinate[i]] += linked(effects, tape, i)


@loop
def scale_effects_back(effects: Effects, tape: Tape) -> None:
    for i in range(len(effects.coordinate) if len(effects.link_source) else 0):
        linked_back(effects, tape, i, tape.adjoint[effects.coordinate[i]])
    for i, j in enumerate(effects.coordinate):
        slope, tape.adjoint[j] = tape.adjoint[j], 0.0
        tape.gradient[j] += slope * tape.values[effects.scale[i]]
        tape.by_scale[i] = slope * tape.coordinates[j]


@loop
def add_shards(shards: np.ndarray, log_f: np.ndarray, scores: np.ndarray) -> None:
    """Add up, in a fixed order, and clear rows of (log density, scores)."""
    for j in range(len(scores)):
        scores[j] = 0.0
    for k in range(len(shards)):
        shard = shards[k]
        log_f[0] += shard[0]
        for j in range(len(scores)):
            scores[j] += shard[1 + j]
        for j in range(len(shard)):
            shard[j] = 0.0


@summing
def add_quadratic(
    light: Quadratic, multipliers: np.ndarray, log_f: np.ndarray, scores: np.ndarray
) -> None:
    for j in range(len(scores)):
        pull, row = 0.0, light.gram[j]
        for k in range(len(scores)):
            pull += row[k] * (multipliers[k] - light.centre[k])
        scores[j] += light.scores[j] - pull
        log_f[0] += (multipliers[j] - light.centre[j]) * (light.scores[j] - 0.5 * pull)


@summing
def normal_prior(mean: np.ndarray, precision: np.ndarray, tape: Tape) -> None:
    total = 0.0
    for j in range(len(mean)):
        gap = mean[j] - tape.coordinates[j]
        tape.gradient[j] += precision[j] * gap
        total += precision[j] * gap * gap
    tape.log_f[0] -= 0.5 * total
