"""The map from whitened u to the coordinates, and its derivative, written out for speed.

The head is affine in u. Each effect then follows from its conditional under the working Gaussian,
given all before it, at the *present* value of its scale σ. With the held weight w and pull t of the
data on the coefficient σz, and a prior N(a, 1/r) on z:

    precision = r + σ²w        z = (σt + ra) / precision + u / √precision

This is the centred form where data are strong and the non-centred one where they are weak. The map
is triangular, so its log Jacobian is -½ Σ log precision.
"""

import math
from typing import NamedTuple

import numpy as np

from pymc_biwls.density.leaves import Leaves
from pymc_biwls.density.stages import Tape, linked, linked_back
from pymc_biwls.native.routine import Routine, bind, loop, summing
from pymc_biwls.regression import Effects
from pymc_biwls.sparse_cholesky import Sparse


class Conditionals(NamedTuple):
    """The working Gaussian's conditional of each effect, around the centres."""

    head: np.ndarray
    head_centre: np.ndarray
    centre: np.ndarray
    weight: np.ndarray
    pull: np.ndarray
    prior_precision: np.ndarray
    prior_mean: np.ndarray
    head_coupling: np.ndarray
    """(effects, leading part of the head): how a deviation from the centre lessens each pull."""
    coupling: Sparse
    """The same for earlier effects: strictly lower triangular."""
    loadings: np.ndarray
    """(effects, 2, rank): `loadings[i, 1] @ loadings[j, 0]` adds to that for each earlier j."""

    def routines(self, leaves: Leaves, u: np.ndarray, gradient: np.ndarray) -> list[Routine]:
        """From the effects' `u` to the tape, from the tape to `gradient`, and back to `u`."""
        (effects, coupled), rank = self.head_coupling.shape, self.loadings.shape[2]
        notes = Notes(*map(np.zeros, (effects, effects, effects, coupled, rank)))
        uses = (colour_effects, u), (colour_effects_back, gradient), (whiten_effects, u)
        return [bind(function, leaves.effects, self, notes, leaves.tape, x) for function, x in uses]


class Notes(NamedTuple):
    """What the sweep over the effects leaves for the sweep back."""

    spread: np.ndarray
    slope: np.ndarray
    """dz/dσ at fixed u"""
    deviation: np.ndarray
    head_deviation: np.ndarray
    loaded: np.ndarray
    """The deviations so far, times their loadings."""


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
def colour_head_back(head: np.ndarray, root: np.ndarray, tape: Tape, gradient: np.ndarray) -> None:
    for i in range(len(head)):
        slope, gradient[i] = tape.gradient[head[i]], 0.0
        for k in range(i + 1):
            gradient[k] += root[i, k] * slope


@loop
def colour_local(
    local: np.ndarray, offset: np.ndarray, sds: np.ndarray, u: np.ndarray, tape: Tape
) -> None:
    for i, j in enumerate(local):
        tape.coordinates[j] = offset[i] + sds[i] * u[i]


@loop
def colour_local_back(local: np.ndarray, sds: np.ndarray, tape: Tape, gradient: np.ndarray) -> None:
    for i, j in enumerate(local):
        gradient[i] = sds[i] * tape.gradient[j]


@summing
def _sweep(
    effects: Effects, held: Conditionals, notes: Notes, tape: Tape, u: np.ndarray, inverted: bool
) -> None:
    coupling, loaded, determinant = held.coupling, notes.loaded, 1.0
    loaded[:] = 0.0
    for k in range(len(notes.head_deviation)):
        notes.head_deviation[k] = tape.coordinates[held.head[k]] - held.head_centre[k]
    for i, j in enumerate(effects.coordinate):
        sigma, weight = tape.values[effects.scale[i]], held.weight[i]
        earlier = linked(effects, tape, i)
        pull = held.pull[i] + weight * (held.centre[i] - earlier)
        for k in range(len(notes.head_deviation)):
            pull -= held.head_coupling[i, k] * notes.head_deviation[k]
        for entry in range(coupling.start[i], coupling.start[i + 1]):
            pull -= coupling.entry[entry] * notes.deviation[coupling.column[entry]]
        for k in range(len(loaded)):
            pull -= held.loadings[i, 1, k] * loaded[k]

        spread = 1.0 / math.sqrt(held.prior_precision[i] + sigma * sigma * weight)
        mean = (sigma * pull + held.prior_precision[i] * held.prior_mean[i]) * spread * spread
        if inverted:
            u[i] = (tape.coordinates[j] - mean) / spread
        z = tape.coordinates[j] = mean + spread * u[i]
        deviation = earlier + sigma * z - held.centre[i]
        notes.deviation[i], notes.spread[i] = deviation, spread
        for k in range(len(loaded)):
            loaded[k] += held.loadings[i, 0, k] * deviation
        notes.slope[i] = (pull - sigma * weight * (mean + z)) * spread * spread

        determinant *= spread
        if not 1e-100 < determinant < 1e100:
            tape.log_f[0] += math.log(determinant)
            determinant = 1.0
    tape.log_f[0] += math.log(determinant)


@loop
def colour_effects(
    effects: Effects, held: Conditionals, notes: Notes, tape: Tape, u: np.ndarray
) -> None:
    """Set the effects' coordinates from their u, and add the log Jacobian to the tape."""
    _sweep(effects, held, notes, tape, u, False)


@loop
def whiten_effects(
    effects: Effects, held: Conditionals, notes: Notes, tape: Tape, u: np.ndarray
) -> None:
    """Set u from the coordinates, and add the same log Jacobian."""
    _sweep(effects, held, notes, tape, u, True)


@summing
def colour_effects_back(
    effects: Effects, held: Conditionals, notes: Notes, tape: Tape, gradient: np.ndarray
) -> None:
    """The gradient in the effects' u, and their share of that in the scales and the head."""
    coupling, by_deviation, by_head = held.coupling, notes.deviation, notes.head_deviation
    by_loaded = notes.loaded
    by_deviation[:] = by_head[:] = by_loaded[:] = 0.0
    for i in range(len(gradient) - 1, -1, -1):
        j, scale, weight = effects.coordinate[i], effects.scale[i], held.weight[i]
        sigma, variance = tape.values[scale], notes.spread[i] ** 2
        by_own = by_deviation[i]
        for k in range(len(by_loaded)):
            by_own += held.loadings[i, 0, k] * by_loaded[k]
        by_z = tape.gradient[j] + sigma * by_own
        by_pull, by_jacobian = by_z * sigma * variance, -sigma * weight * variance
        gradient[i] = by_z * notes.spread[i]
        by_scale = by_own * tape.coordinates[j] + by_z * notes.slope[i] + by_jacobian
        tape.adjoint[scale] += by_scale

        for k in range(len(by_head)):
            by_head[k] -= held.head_coupling[i, k] * by_pull
        for entry in range(coupling.start[i], coupling.start[i + 1]):
            by_deviation[coupling.column[entry]] -= coupling.entry[entry] * by_pull
        for k in range(len(by_loaded)):
            by_loaded[k] -= held.loadings[i, 1, k] * by_pull
        linked_back(effects, tape, i, by_own - weight * by_pull)
    for k in range(len(by_head)):
        tape.gradient[held.head[k]] += by_head[k]
