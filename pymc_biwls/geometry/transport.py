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
from pymc_biwls.native.vector_math import add, dot, exp, log
from pymc_biwls.regression import Effects
from pymc_biwls.sparse_cholesky import Sparse

LAG = 4
"""An effect's loadings reach none of the next few, whose sums then need not wait for it."""


class Following(NamedTuple):
    """w and t are divided by 1 + Σ share · (exp(power · d) - 1), for the head's deviations d."""

    places: np.ndarray = np.zeros(0, dtype=int)
    powers: np.ndarray = np.zeros(0)
    shares: np.ndarray = np.zeros((0, 0))
    """(places, effects)"""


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
    """(leading part of the head, effects): how a deviation from the centre lessens each pull."""
    coupling: Sparse
    """The same for earlier effects: strictly lower triangular."""
    loadings: np.ndarray
    """(effects, 2, rank): `loadings[i, 1] @ loadings[j, 0]` adds to that for each j < i - LAG."""
    following: Following = Following()

    def routines(self, leaves: Leaves, u: np.ndarray, gradient: np.ndarray) -> list[Routine]:
        """From the effects' `u` to the tape, from the tape to `gradient`, and back to `u`."""
        notes = Notes._make([*np.zeros((6, len(u))), np.zeros(self.loadings.shape[2])])
        uses = (colour_effects, u), (colour_effects_back, gradient), (whiten_effects, u)
        return [bind(function, leaves.effects, self, notes, leaves.tape, x) for function, x in uses]


class Notes(NamedTuple):
    """What the sweep over the effects leaves for the sweep back."""

    sigma: np.ndarray
    boost: np.ndarray
    spread: np.ndarray
    pull: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray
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


@loop
def _growth(held: Conditionals, tape: Tape, k: int) -> float:
    place = held.following.places[k]
    deviation = tape.coordinates[held.head[place]] - held.head_centre[place]
    return exp(held.following.powers[k] * deviation)


@summing
def _prepare(effects: Effects, held: Conditionals, notes: Notes, tape: Tape) -> None:
    """All that depends on the head alone, with the log Jacobian, in loops that vectorise."""
    sigma, boost, spread, log_jacobian = notes.sigma, notes.boost, notes.spread, 0.0
    for i, place in enumerate(effects.scale):
        sigma[i], boost[i] = tape.values[place], 1.0
    for k in range(len(held.following.places)):
        add(boost, _growth(held, tape, k) - 1, held.following.shares[k])
    for i in range(len(boost) if len(held.following.places) else 0):
        boost[i] = 1 / boost[i]
    for i in range(len(sigma)):
        weight = boost[i] * held.weight[i]
        spread[i] = 1.0 / math.sqrt(held.prior_precision[i] + sigma[i] * sigma[i] * weight)
    for i in range(len(sigma)):
        notes.pull[i] = held.pull[i] + held.weight[i] * held.centre[i]
    for i in range(len(sigma)):
        log_jacobian += log(spread[i])
    tape.log_f[0] += log_jacobian
    for k in range(len(held.head_coupling)):
        add(notes.pull, held.head_centre[k] - tape.coordinates[held.head[k]], held.head_coupling[k])


@loop
def _sweep(
    effects: Effects, held: Conditionals, notes: Notes, tape: Tape, u: np.ndarray, inverted: bool
) -> None:
    _prepare(effects, held, notes, tape)
    coupling, loaded = held.coupling, notes.loaded
    for k in range(len(loaded)):
        loaded[k] = 0.0
    for i, j in enumerate(effects.coordinate):
        sigma, spread, earlier = notes.sigma[i], notes.spread[i], linked(effects, tape, i)
        pull = notes.pull[i] - held.weight[i] * earlier
        for entry in range(coupling.start[i], coupling.start[i + 1]):
            pull -= coupling.entry[entry] * notes.deviation[coupling.column[entry]]
        if len(loaded) and i > LAG:
            add(loaded, notes.deviation[i - LAG - 1], held.loadings[i - LAG - 1, 0])
            pull -= dot(held.loadings[i, 1], loaded)
        pull *= notes.boost[i]
        mean = (sigma * pull + held.prior_precision[i] * held.prior_mean[i]) * spread * spread
        if inverted:
            u[i] = (tape.coordinates[j] - mean) / spread
        z = tape.coordinates[j] = mean + spread * u[i]
        deviation = earlier + sigma * z - held.centre[i]
        notes.deviation[i], notes.pull[i], notes.mean[i] = deviation, pull, mean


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


@loop
def colour_effects_back(
    effects: Effects, held: Conditionals, notes: Notes, tape: Tape, gradient: np.ndarray
) -> None:
    """The gradient in the effects' u, and their share of that in the scales and the head."""
    coupling, by_deviation, by_loaded = held.coupling, notes.deviation, notes.loaded
    for k in range(len(by_deviation)):
        by_deviation[k] = 0.0
    for k in range(len(by_loaded)):
        by_loaded[k] = 0.0
    for back in range(len(gradient)):
        i = np.uint64(len(gradient) - 1 - back)
        j, sigma, weight = effects.coordinate[i], notes.sigma[i], notes.boost[i] * held.weight[i]
        z, variance, by_own = tape.coordinates[j], notes.spread[i] ** 2, by_deviation[i]
        if len(by_loaded) and back > LAG:
            later = len(gradient) - back + LAG
            add(by_loaded, -notes.pull[later], held.loadings[later, 1])
            by_own += dot(held.loadings[i, 0], by_loaded)
        by_z = tape.gradient[j] + sigma * by_own
        gradient[i], by_pull = by_z * notes.spread[i], by_z * sigma * variance * notes.boost[i]
        slope = notes.pull[i] - sigma * weight * (notes.mean[i] + z)
        by_sigma = variance * (by_z * slope - sigma * weight)
        tape.adjoint[effects.scale[i]] += by_own * z + by_sigma
        # In its inverse. The boost's root enters as σ does, but for once more in the mean.
        notes.boost[i] *= -0.5 * sigma * (by_sigma + by_z * variance * notes.pull[i])
        for entry in range(coupling.start[i], coupling.start[i + 1]):
            by_deviation[coupling.column[entry]] -= coupling.entry[entry] * by_pull
        linked_back(effects, tape, i, by_own - held.weight[i] * by_pull)
        notes.pull[i] = by_pull
    for k in range(len(held.head_coupling)):
        tape.gradient[held.head[k]] -= dot(held.head_coupling[k], notes.pull)
    places, powers, shares = held.following
    for k, place in enumerate(places):
        slope = powers[k] * _growth(held, tape, k)
        tape.gradient[held.head[place]] += slope * dot(shares[k], notes.boost)
