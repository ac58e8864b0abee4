"""The map from whitened u to the coordinates, and its derivative.

The head is affine in u. Each effect then follows from its conditional under the working Gaussian,
given all before it, at the *present* value of its scale σ. With the held weight w and pull t of the
data on the coefficient σz, and a prior N(a, 1/r) on z:

    precision = r + σ²w        z = (σt + ra) / precision + u / √precision

This is the centred form where data are strong and the non-centred one where they are weak. The map
is triangular, so its log Jacobian is -½ Σ log precision.
"""

import math

import numpy as np

from pymc_biwls.native.routine import summing

# The columns of the `held` and `notes` tables, which have one row for each effect
CENTRE, WEIGHT, PULL, PRIOR_PRECISION, PRIOR_MEAN = range(5)
_SPREAD, _SLOPE = range(2)


@summing
def colour_head(
    head: np.ndarray, offset: np.ndarray, root: np.ndarray, u: np.ndarray, coordinates: np.ndarray
) -> None:
    for i in range(len(head)):
        total = 0.0
        for k in range(i + 1):
            total += root[i, k] * u[k]
        coordinates[head[i]] = offset[i] + total


@summing
def colour_head_back(
    head: np.ndarray,
    root: np.ndarray,
    adjoint: np.ndarray,
    coordinate_gradient: np.ndarray,
    gradient: np.ndarray,
) -> None:
    for i in range(len(head)):
        coordinate_gradient[head[i]] += adjoint[head[i]]
        slope = coordinate_gradient[head[i]]
        gradient[i] = 0.0
        for k in range(i + 1):
            gradient[k] += root[i, k] * slope


@summing
def colour_effects(
    is_inverse: np.ndarray,
    head: np.ndarray,
    head_centre: np.ndarray,
    coordinate: np.ndarray,
    scale: np.ndarray,
    link_start: np.ndarray,
    link_scale: np.ndarray,
    link_source: np.ndarray,
    held: np.ndarray,
    head_coupling: np.ndarray,
    start: np.ndarray,
    column: np.ndarray,
    coupling: np.ndarray,
    notes: np.ndarray,
    deviation: np.ndarray,
    u: np.ndarray,
    coordinates: np.ndarray,
    values: np.ndarray,
    log_f: np.ndarray,
) -> None:
    """Set the effects' coordinates from u or, if `is_inverse`, their u from the coordinates."""
    first = len(head)
    for k in range(first):
        deviation[k] = coordinates[head[k]] - head_centre[k]
    determinant = 1.0
    for i in range(len(coordinate)):
        j, sigma, weight = coordinate[i], values[scale[i]], held[i, WEIGHT]
        linked = 0.0
        for k in range(link_start[i], link_start[i + 1]):
            linked += values[link_scale[k]] * coordinates[link_source[k]]
        pull = held[i, PULL] + weight * (held[i, CENTRE] - linked)
        for k in range(head_coupling.shape[1]):
            pull -= head_coupling[i, k] * deviation[k]
        for entry in range(start[i], start[i + 1]):
            pull -= coupling[entry] * deviation[column[entry]]

        spread = 1.0 / math.sqrt(held[i, PRIOR_PRECISION] + sigma * sigma * weight)
        mean = (sigma * pull + held[i, PRIOR_PRECISION] * held[i, PRIOR_MEAN]) * spread * spread
        if is_inverse[0]:
            u[first + i] = (coordinates[j] - mean) / spread
        else:
            coordinates[j] = mean + spread * u[first + i]
        values[j] = linked + sigma * coordinates[j]
        deviation[first + i] = values[j] - held[i, CENTRE]
        notes[i, _SPREAD] = spread
        # dz/dσ at fixed u
        notes[i, _SLOPE] = (pull - sigma * weight * (mean + coordinates[j])) * spread * spread

        determinant *= spread
        if not 1e-100 < determinant < 1e100:
            log_f[1] += math.log(determinant)
            determinant = 1.0
    log_f[1] += math.log(determinant)


@summing
def colour_effects_back(
    head: np.ndarray,
    coordinate: np.ndarray,
    scale: np.ndarray,
    link_start: np.ndarray,
    link_scale: np.ndarray,
    link_source: np.ndarray,
    held: np.ndarray,
    head_coupling: np.ndarray,
    start: np.ndarray,
    column: np.ndarray,
    coupling: np.ndarray,
    notes: np.ndarray,
    deviation_adjoint: np.ndarray,
    coordinates: np.ndarray,
    values: np.ndarray,
    adjoint: np.ndarray,
    coordinate_gradient: np.ndarray,
    gradient: np.ndarray,
) -> None:
    """The gradient in the effects' u, and their share of that in the scales and the head."""
    first = len(head)
    for k in range(len(deviation_adjoint)):
        deviation_adjoint[k] = 0.0
    for i in range(len(coordinate) - 1, -1, -1):
        j, sigma, weight = coordinate[i], values[scale[i]], held[i, WEIGHT]
        variance = notes[i, _SPREAD] ** 2
        by_coefficient = adjoint[j] + deviation_adjoint[first + i]
        by_z = coordinate_gradient[j] + sigma * by_coefficient
        by_pull = by_z * sigma * variance
        gradient[first + i] = by_z * notes[i, _SPREAD]
        adjoint[scale[i]] += by_coefficient * coordinates[j] + by_z * notes[i, _SLOPE]
        adjoint[scale[i]] -= sigma * weight * variance  # from the log Jacobian

        for k in range(head_coupling.shape[1]):
            deviation_adjoint[k] -= head_coupling[i, k] * by_pull
        for entry in range(start[i], start[i + 1]):
            deviation_adjoint[column[entry]] -= coupling[entry] * by_pull
        by_linked = by_coefficient - weight * by_pull
        for k in range(link_start[i], link_start[i + 1]):
            adjoint[link_scale[k]] += by_linked * coordinates[link_source[k]]
            coordinate_gradient[link_source[k]] += by_linked * values[link_scale[k]]
    for k in range(first):
        adjoint[head[k]] += deviation_adjoint[k]
