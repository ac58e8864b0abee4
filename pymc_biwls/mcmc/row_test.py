"""What the light rows' remainders add to the Hastings ratio, by a Poisson sample of them.

Where the state or the proposal lies beyond the bounds' reach, a full pass gives it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymc_biwls.density import columns, stages
from pymc_biwls.density.columns import BLOCK, entry
from pymc_biwls.density.density import Density
from pymc_biwls.density.design import Design
from pymc_biwls.density.layout import Bounds, Part
from pymc_biwls.density.row_formula import bind_formula
from pymc_biwls.density.stages import copy
from pymc_biwls.errors import USE_NUTS
from pymc_biwls.families import expansion
from pymc_biwls.families.expansion import FLOOR, remainder_change
from pymc_biwls.mcmc import kernel
from pymc_biwls.native.routine import (
    ORDER,
    VALUE,
    Routine,
    call,
    generator_addresses,
    in_order,
    loop,
    source_digest,
    summing,
    uniform,
)
from pymc_biwls.native.scalar_code import jit_formula
from pymc_biwls.sparse_cholesky import Sparse

# What a chain asks of a test, about the point at which its density was last evaluated
BEGIN, JUDGE, ACCEPT = range(3)


class Trial(NamedTuple):
    """Of the chain's state and then the proposal."""

    multipliers: np.ndarray
    remainders: np.ndarray
    """Summed over the light rows; NaN until a full pass has been needed."""
    sampled: np.ndarray
    """The log ratio from a sample, or NaN; and the row whose bound failed, or -1."""


class FullPass(NamedTuple):
    handle: np.ndarray
    multipliers: np.ndarray
    heights: np.ndarray
    """Of all the rows, and of the heavy ones with the quadratic."""


class Source(NamedTuple):
    """The design, for reading one row at a time."""

    dense: np.ndarray
    dense_start: np.ndarray
    outcomes: np.ndarray
    centre: np.ndarray


class Sample(NamedTuple):
    """Room for a block of drawn rows, and the routine that takes their `inputs` to `changes`."""

    handle: np.ndarray
    filled: np.ndarray
    rows: np.ndarray
    inputs: np.ndarray
    changes: np.ndarray
    moves: np.ndarray
    generator: np.ndarray


class RowTest:
    """At `JUDGE`, `routine` adds its term to `log_ratio`."""

    def __init__(self, density: Density, rng: np.random.Generator) -> None:
        self._density, self._rng, self.log_ratio = density, rng, np.zeros(1)
        self._trials: list[tuple[str, Trial]] = []
        parts = zip(density.layout.parts, density.layout.spans, strict=True)
        self.routine = in_order([self._bind(*x) for x in parts if x[0].light])

    def __reduce__(self) -> tuple:
        return RowTest, (self._density, self._rng)

    def check(self) -> None:
        for name, trial in self._trials:
            if trial.sampled[1] >= 0:
                raise FloatingPointError(
                    f"A proven bound failed in a row of '{name}', so the draws would not be exact. "
                    f"Were its data changed during sampling? If not, please report it. {USE_NUTS}"
                )

    def _bind(self, part: Part, span: slice) -> Routine:
        assert part.light is not None
        whole, quadratic, bounds = part.light
        assert bounds is not None
        trial = Trial(np.zeros((2, whole.columns)), np.zeros(2), np.array([np.nan, -1]))
        self._trials.append((part.name, trial))
        probe, scores, heights = *np.zeros((2, whole.columns)), np.zeros(2)
        passes: list = []
        for k, rows in enumerate([part._replace(design=whole, light=None), part]):
            passes += self._density.bind_rows(rows, probe, heights[k:], scores)[0]
        parts = in_order(passes), self._bind_sample(part, whole, quadratic.centre, bounds, trial)
        full = FullPass(np.array([parts[0].handle]), probe, heights)
        latest, sampler = self._density.multipliers[span], np.array([parts[1].handle])
        arguments = ORDER, latest, trial, sampler, full, self.log_ratio
        routine = Routine("row_test", _key(), _build_test, arguments)
        routine.parts = parts
        return routine

    def _bind_sample(
        self, part: Part, whole: Design, centre: np.ndarray, bounds: Bounds, trial: Trial
    ) -> Routine:
        inputs = np.zeros((3 * len(whole.sparse) + whole.outcomes.count, BLOCK))
        count, rows, changes = np.zeros(1, int), np.zeros(BLOCK, int), np.zeros((1, BLOCK))
        formula = bind_formula(remainder_change, part.family, whole, inputs, changes, count)
        moves, generator = np.zeros((2, whole.columns)), generator_addresses(self._rng)
        sample = Sample(np.array([formula.handle]), count, rows, inputs, changes, moves, generator)
        source = Source(whole.dense.table, whole.dense_start, whole.outcomes.table, centre)
        arguments = trial, bounds.root, bounds.cumulative, source, whole.stacked_sparse, sample
        routine = Routine("row_sample", _key(), _build_sample, arguments)
        routine.parts = formula, whole
        return routine


def _key() -> str:
    return source_digest(
        __file__, kernel.__file__, columns.__file__, stages.__file__, expansion.__file__
    )


def _build_test() -> Callable:
    log_remainder_ratio = jit_formula(kernel.log_remainder_ratio)

    @loop
    def run(
        request: int,
        latest: np.ndarray,
        trial: Trial,
        sampler: np.ndarray,
        full: FullPass,
        log_ratio: np.ndarray,
    ) -> None:
        if request != JUDGE:
            copy(latest, trial.multipliers[0])
            trial.remainders[0] = trial.remainders[1] if request == ACCEPT else math.nan
            return
        copy(latest, trial.multipliers[1])
        trial.remainders[1] = math.nan
        call(sampler[0], VALUE)
        if not math.isnan(trial.sampled[0]):
            log_ratio[0] += trial.sampled[0]
            return
        for side in range(2):
            if math.isnan(trial.remainders[side]):
                copy(trial.multipliers[side], full.multipliers)
                full.heights[0] = full.heights[1] = 0.0
                call(full.handle[0], VALUE)
                trial.remainders[side] = full.heights[0] - full.heights[1]
        log_ratio[0] += log_remainder_ratio(trial.remainders[0], trial.remainders[1])

    return run


@summing
def _squared_length(root: np.ndarray, move: np.ndarray) -> float:
    total = 0.0
    for row in root:
        product = 0.0
        for j in range(len(move)):
            product += row[j] * move[j]
        total += product * product
    return total


@loop
def _row_at(cumulative: np.ndarray, position: float) -> int:
    low, high = 0, len(cumulative) - 1
    while high - low > 1:
        middle = (low + high) >> 1
        low, high = (middle, high) if cumulative[middle] <= position else (low, middle)
    return low


@loop
def _fetch(source: Source, sparse: Sparse, sample: Sample, slot: int) -> None:
    """Set the inputs of `remainder_change`."""
    row, moves, inputs = sample.rows[slot], sample.moves, sample.inputs
    predictors = len(source.dense_start) - 1
    for k in range(predictors):
        eta = before = after = 0.0
        for j in range(source.dense_start[k], source.dense_start[k + 1]):
            x = entry(source.dense, j, row)
            eta, before, after = (
                eta + x * source.centre[j],
                before + x * moves[0, j],
                after + x * moves[1, j],
            )
        if len(sparse.entry):
            place = k * ((len(sparse.start) - 1) // predictors) + row
            for i in range(sparse.start[place], sparse.start[place + 1]):
                x, m = sparse.entry[i], sparse.column[i]
                eta, before, after = (
                    eta + x * source.centre[m],
                    before + x * moves[0, m],
                    after + x * moves[1, m],
                )
        inputs[k, slot], inputs[predictors + k, slot] = eta, before
        inputs[2 * predictors + k, slot] = after
    for j in range(len(source.outcomes)):
        inputs[3 * predictors + j, slot] = entry(source.outcomes, j, row)


def _build_sample() -> Callable:
    sampled_row = jit_formula(kernel.sampled_row)

    @loop
    def run(
        trial: Trial,
        root: np.ndarray,
        cumulative: np.ndarray,
        source: Source,
        sparse: Sparse,
        sample: Sample,
    ) -> None:
        rate, (function, state) = FLOOR, sample.generator
        trial.sampled[0] = math.nan
        for side in range(2):
            for j in range(len(source.centre)):
                sample.moves[side, j] = trial.multipliers[side, j] - source.centre[j]
            square = _squared_length(root, sample.moves[side])
            if not square <= 1:  # either point rules the sample out, so the choice is symmetric
                return
            rate += square * math.sqrt(square)
        # A Poisson process along the bounds, laid end to end
        position, log_ratio = -math.log1p(-uniform(function, state)) / rate, 0.0
        while position < cumulative[-1]:
            count = 0
            while position < cumulative[-1] and count < BLOCK:
                sample.rows[count], count = _row_at(cumulative, position), count + 1
                position -= math.log1p(-uniform(function, state)) / rate
            for slot in range(count):
                _fetch(source, sparse, sample, slot)
            sample.filled[0] = count
            call(sample.handle[0], VALUE)
            for slot in range(count):
                row, change = sample.rows[slot], sample.changes[0, slot]
                bound = rate * (cumulative[row + 1] - cumulative[row])
                if not abs(change) <= bound:
                    trial.sampled[1] = row
                log_ratio += sampled_row(bound, change, uniform(function, state))
        trial.sampled[0] = log_ratio

    return run
