"""The small steps between the coordinates and the design's columns, and back for the gradient.

`values` is laid out as `Structure` describes, and `adjoint` holds the derivatives in them.
"""

import numpy as np

from pymc_biwls.native.routine import loop


@loop
def begin(
    coordinates: np.ndarray,
    values: np.ndarray,
    adjoint: np.ndarray,
    scores: np.ndarray,
    log_f: np.ndarray,
) -> None:
    size = len(coordinates)
    for j in range(len(values)):
        values[j] = coordinates[j] if j < size else 1.0 if j == size else 0.0
        adjoint[j] = 0.0
    for j in range(len(scores)):
        scores[j] = 0.0
    log_f[0] = log_f[1] = 0.0


@loop
def multiply(products: np.ndarray, values: np.ndarray) -> None:
    for k in range(len(products)):
        values[products[k, 0]] = values[products[k, 1]] * values[products[k, 2]]


@loop
def multiply_back(products: np.ndarray, values: np.ndarray, adjoint: np.ndarray) -> None:
    for k in range(len(products) - 1, -1, -1):
        result, left, right = products[k, 0], products[k, 1], products[k, 2]
        adjoint[left] += adjoint[result] * values[right]
        adjoint[right] += adjoint[result] * values[left]


@loop
def sparse_product(
    start: np.ndarray, column: np.ndarray, entry: np.ndarray, x: np.ndarray, result: np.ndarray
) -> None:
    for row in range(len(result)):
        total = 0.0
        for k in range(start[row], start[row + 1]):
            total += entry[k] * x[column[k]]
        result[row] = total


@loop
def add_shards(shards: np.ndarray, log_f: np.ndarray, scores: np.ndarray) -> None:
    """Add up, in a fixed order, and clear rows of (log density, scores)."""
    for shard in shards:
        log_f[0] += shard[0]
        for j in range(len(scores)):
            scores[j] += shard[1 + j]
        for j in range(len(shard)):
            shard[j] = 0.0


@loop
def normal_prior(
    mean: np.ndarray,
    precision: np.ndarray,
    coordinates: np.ndarray,
    log_f: np.ndarray,
    gradient: np.ndarray,
) -> None:
    total = 0.0
    for j in range(len(coordinates)):
        gradient[j] = precision[j] * (mean[j] - coordinates[j])
        total += gradient[j] * (mean[j] - coordinates[j])
    log_f[0] -= 0.5 * total
