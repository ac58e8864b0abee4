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
from pymc_biwls.native.routine import GRADIENT, INVERSE, ORDER, Routine, bind, copy, loop, summing
from pymc_biwls.native.vector_math import add, add_dots, add_multiples, clear, dot, exp, sum_of_logs
from pymc_biwls.regression import Effects
from pymc_biwls.sparse_cholesky import NEXT, Sparse

BATCH = 8
"""Effects whose loadings are read together, and so cannot couple them to one another."""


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
    """(2, effects, rank): `loadings[1, i] @ loadings[0, j]` couples i to each earlier batch's j."""
    following: Following = Following()

    def routines(self, leaves: Leaves, u: np.ndarray, gradient: np.ndarray) -> list[Routine]:
        """From the effects' `u` to the tape or back, and from the tape to `gradient`."""
        notes = Notes._make([*np.zeros((8, len(u))), np.zeros(self.loadings.shape[2])])
        shared = leaves.effects, self, notes, leaves.tape
        there = bind(colour_effects, ORDER, *shared, u)
        return [there, bind(colour_effects_back, *shared, gradient)]


class Notes(NamedTuple):
    """What the way there leaves for the way back."""

    sigma: np.ndarray
    boost: np.ndarray
    spread: np.ndarray
    gain: np.ndarray
    """The slope of the mean in the pull."""
    pull: np.ndarray
    mean: np.ndarray
    z: np.ndarray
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


@loop
def _is_coupled(effects: Effects, held: Conditionals) -> bool:
    """Whether some effect waits for another. If not, every loop vectorises."""
    return len(held.coupling.entry) + len(effects.link_source) + held.loadings.size > 0


@loop
def _prepare(effects: Effects, held: Conditionals, notes: Notes, tape: Tape) -> None:
    """All that depends on the head alone. A loop that stored more would not vectorise."""
    sigma, boost, spread, gain, pull, mean = notes[:6]
    weight, prior = held.weight, held.prior_precision
    for i in range(len(sigma)):
        sigma[i], boost[i] = tape.values[effects.scale[i]], 1.0
    for k in range(len(held.following.places)):
        add(boost, _growth(held, tape, k) - 1, held.following.shares[k])
    for i in range(len(boost) if len(held.following.places) else 0):
        boost[i] = 1 / boost[i]
    for i in range(len(sigma)):
        spread[i] = 1.0 / math.sqrt(prior[i] + sigma[i] * sigma[i] * boost[i] * weight[i])
    copy(held.pull, pull)
    for k in range(len(held.head_coupling)):
        add(pull, held.head_centre[k] - tape.coordinates[held.head[k]], held.head_coupling[k])
    for i in range(len(sigma)):
        gain[i] = sigma[i] * boost[i] * spread[i] * spread[i]
    for i in range(len(sigma)):
        mean[i] = gain[i] * pull[i] + prior[i] * held.prior_mean[i] * spread[i] * spread[i]


@loop
def _sweep(
    effects: Effects, held: Conditionals, notes: Notes, tape: Tape, u: np.ndarray, inverted: bool
) -> None:
    """Lessen each effect's pull, and so its mean, by the deviations of those before it."""
    coupling, loaded, deviation = held.coupling, notes.loaded, notes.deviation
    size, rank = len(u), (0, len(loaded))
    batch = BATCH if len(loaded) else size
    clear(loaded)
    clear(deviation)
    for first in range(0, size, batch):
        members = first, min(first + batch, size)
        if len(loaded):
            add_dots(held.loadings[1], members, rank, loaded, deviation)
        for i in range(np.uint64(first), np.uint64(members[1])):
            j, earlier = effects.coordinate[i], linked(effects, tape, i)
            taken = deviation[i] + held.weight[i] * earlier
            for entry in range(coupling.start[i], coupling.start[i + NEXT]):
                taken += coupling.entry[entry] * deviation[coupling.column[entry]]
            notes.pull[i] -= taken
            notes.mean[i] -= notes.gain[i] * taken
            if not inverted:
                tape.coordinates[j] = notes.mean[i] + notes.spread[i] * u[i]
            deviation[i] = earlier + notes.sigma[i] * tape.coordinates[j] - held.centre[i]
        if len(loaded):
            add_multiples(held.loadings[0], members, rank, deviation, loaded)


@loop
def colour_effects(
    order: int, effects: Effects, held: Conditionals, notes: Notes, tape: Tape, u: np.ndarray
) -> None:
    """Set the effects' coordinates from their u, and add the log Jacobian to the tape."""
    _prepare(effects, held, notes, tape)
    if order != GRADIENT:
        tape.log_f[0] += sum_of_logs(notes.spread)
    is_coupled = _is_coupled(effects, held)
    if is_coupled:
        _sweep(effects, held, notes, tape, u, order == INVERSE)
    for i in range(len(u) if order == INVERSE else 0):
        u[i] = (tape.coordinates[effects.coordinate[i]] - notes.mean[i]) / notes.spread[i]
    for i in range(len(u)):
        notes.z[i] = notes.mean[i] + notes.spread[i] * u[i]
    for i in range(0 if is_coupled else len(u)):
        tape.coordinates[effects.coordinate[i]] = notes.z[i]


@loop
def _sweep_back(
    effects: Effects, held: Conditionals, notes: Notes, tape: Tape, by_z: np.ndarray
) -> None:
    coupling, by_deviation, by_loaded = held.coupling, notes.deviation, notes.loaded
    size, rank = len(by_z), (0, len(by_loaded))
    batch = BATCH if len(by_loaded) else size
    clear(by_loaded)
    clear(by_deviation)
    for first in range((size - 1) // batch * batch, -1, -batch):
        members = first, min(first + batch, size)
        if len(by_loaded):
            add_dots(held.loadings[0], members, rank, by_loaded, by_deviation)
        for back in range(members[1] - first):
            i = np.uint64(members[1] - 1 - back)
            by_own = by_deviation[i]
            by_z[i] = tape.gradient[effects.coordinate[i]] + notes.sigma[i] * by_own
            by_deviation[i] = by_taken = -by_z[i] * notes.gain[i]
            tape.by_scale[i] += by_own * notes.z[i]
            for entry in range(coupling.start[i], coupling.start[i + NEXT]):
                by_deviation[coupling.column[entry]] += coupling.entry[entry] * by_taken
            linked_back(effects, tape, i, by_own + held.weight[i] * by_taken)
        if len(by_loaded):
            add_multiples(held.loadings[1], members, rank, by_deviation, by_loaded)


@loop
def colour_effects_back(
    effects: Effects, held: Conditionals, notes: Notes, tape: Tape, gradient: np.ndarray
) -> None:
    """The gradient in the effects' u, and their share of that in the scales and the head."""
    sigma, boost, spread, gain, pull, mean, z, by_sigma = notes[:8]
    by_z = gradient
    if _is_coupled(effects, held):
        _sweep_back(effects, held, notes, tape, by_z)
    else:
        for i in range(len(by_z)):
            by_z[i] = tape.gradient[effects.coordinate[i]]
    for i in range(len(by_z)):
        resistance = sigma[i] * held.weight[i] * (1 + by_z[i] * (mean[i] + z[i]))
        by_sigma[i] = boost[i] * spread[i] * spread[i] * (by_z[i] * pull[i] - resistance)
    add(tape.by_scale, 1.0, by_sigma)
    by_pull, by_inverse_boost = gain, boost
    for i in range(len(by_z)):
        by_pull[i] *= by_z[i]
    for k in range(len(held.head_coupling)):
        tape.gradient[held.head[k]] -= dot(held.head_coupling[k], by_pull)
    places, powers, shares = held.following
    # The boost's root enters as σ does, but for once more in the mean.
    for i in range(len(by_z) if len(places) else 0):
        by_inverse_boost[i] *= -0.5 * (sigma[i] * by_sigma[i] + by_pull[i] * pull[i])
    for k, place in enumerate(places):
        slope = powers[k] * _growth(held, tape, k)
        tape.gradient[held.head[place]] += slope * dot(shares[k], by_inverse_boost)
    for i in range(len(by_z)):
        gradient[i] = by_z[i] * spread[i]
