"""The small steps between the coordinates and the design's columns, and back for the gradient."""

from typing import NamedTuple

import numpy as np

from pymc_biwls.native.routine import copy, loop, summing
from pymc_biwls.regression import Effects
from pymc_biwls.sparse_cholesky import Sparse


class Tape(NamedTuple):
    """What one evaluation works on. It means nothing from one evaluation to the next."""

    coordinates: np.ndarray
    gradient: np.ndarray
    values: np.ndarray
    adjoint: np.ndarray
    """The derivatives in the values."""
    log_f: np.ndarray


class Quadratic(NamedTuple):
    """In the multipliers of a design's columns, with its slopes and minus its curvature."""

    centre: np.ndarray
    scores: np.ndarray
    gram: np.ndarray


@loop
def assign(destination: tuple, source: tuple) -> None:
    for field in range(len(destination)):
        copy(source[field], destination[field])


@loop
def begin(tape: Tape) -> None:
    size = len(tape.coordinates)
    for j in range(size):
        tape.values[j], tape.adjoint[j], tape.gradient[j] = tape.coordinates[j], 0.0, 0.0
    for j in range(size, len(tape.values)):
        tape.values[j] = tape.adjoint[j] = 0.0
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
    for k in range(effects.link_start[i], effects.link_start[i + 1]):
        total += tape.values[effects.link_scale[k]] * tape.coordinates[effects.link_source[k]]
    return total


@loop
def linked_back(effects: Effects, tape: Tape, i: int, slope: float) -> None:
    for k in range(effects.link_start[i], effects.link_start[i + 1]):
        tape.adjoint[effects.link_scale[k]] += slope * tape.coordinates[effects.link_source[k]]
        tape.gradient[effects.link_source[k]] += slope * tape.values[effects.link_scale[k]]


@loop
def scale_effects(effects: Effects, tape: Tape) -> None:
    for i, j in enumerate(effects.coordinate):
        own = tape.values[effects.scale[i]] * tape.coordinates[j]
        tape.values[j] = own + linked(effects, tape, i)


@loop
def scale_effects_back(effects: Effects, tape: Tape) -> None:
    for i, j in enumerate(effects.coordinate):
        slope, tape.adjoint[j] = tape.adjoint[j], 0.0
        tape.gradient[j] += slope * tape.values[effects.scale[i]]
        tape.adjoint[effects.scale[i]] += slope * tape.coordinates[j]
        linked_back(effects, tape, i, slope)


@loop
def sparse_product(matrix: Sparse, x: np.ndarray, result: np.ndarray) -> None:
    for row in range(len(result)):
        total = 0.0
        for k in range(matrix.start[row], matrix.start[row + 1]):
            total += matrix.entry[k] * x[matrix.column[k]]
        result[row] = total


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
