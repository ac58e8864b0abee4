"""A Poisson sample of the light rows, each drawn at a rate that bounds its remainder's change."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pymc_biwls.density.columns import BLOCK, gather
from pymc_biwls.density.design import Design
from pymc_biwls.density.layout import DistantRows, Part
from pymc_biwls.density.row_formula import bind_formula
from pymc_biwls.families import expansion
from pymc_biwls.families.expansion import FLOOR, remainder_change
from pymc_biwls.mcmc import kernel
from pymc_biwls.native.routine import (
    VALUE,
    Callback,
    Halt,
    Routine,
    bind,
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


class Source(NamedTuple):
    """The design, for reading rows at random places."""

    dense: np.ndarray
    dense_start: np.ndarray
    outcomes: np.ndarray


class Sample(NamedTuple):
    """Room for a block of drawn rows, whose `inputs` a formula takes to `changes`."""

    filled: np.ndarray
    positions: np.ndarray
    rows: np.ndarray
    bounds: np.ndarray
    column: np.ndarray
    inputs: np.ndarray
    changes: np.ndarray
    multipliers: np.ndarray
    """The centre, and the moves from it to the state and to the proposal."""
    generator: np.ndarray


def bind_sample(
    part: Part, rng: np.random.Generator, ends: np.ndarray, result: np.ndarray, halt: Halt
) -> Routine:
    """A routine that judges the move between two rows of multipliers, the `ends`.

    `result[0]` becomes the sample's term of the log Hastings ratio, or NaN if an end is beyond the
    bounds' reach. `result[1]` becomes 1 if a row's bound fails.
    """
    assert part.light and part.light.bounds
    whole, (root, cumulative, _), heavy = part.light.whole, part.light.bounds, part.design
    sample = Sample(
        filled=np.zeros(1, int),
        positions=np.zeros(BLOCK),
        rows=np.zeros(BLOCK, int),
        bounds=np.zeros(BLOCK),
        column=np.zeros(BLOCK),
        inputs=np.zeros((3 * len(heavy.sparse) + heavy.outcomes.count, BLOCK)),
        changes=np.zeros((1, BLOCK)),
        multipliers=np.tile(part.light.quadratic.centre, (3, 1)),
        generator=generator_addresses(rng),
    )
    if isinstance(whole, Design):
        source = Source(whole.dense.table, whole.dense_start, whole.outcomes.table)
        fetch: Any = bind(_fetch, cumulative, source, whole.stacked_sparse, sample)
    else:
        fetch = Callback(lambda order: _take_next(whole, sample), halt)
    arrays = sample.inputs, sample.changes, sample.filled
    changes = in_order([fetch, bind_formula(remainder_change, part.family, heavy, *arrays)])
    arguments = ends, result, root, cumulative[-1:], np.array([changes.handle]), sample
    routine = Routine("row_sample", _key(), _build, arguments)
    routine.parts = changes, whole, rng
    return routine


def _take_next(whole: DistantRows, sample: Sample) -> None:
    """As `_fetch`, from rows that were drawn ahead."""
    count = sample.filled[0]
    rows, sample.bounds[:count] = whole.drawn(count)
    predictors = rows.predictors(sample.multipliers).swapaxes(0, 1)
    sample.inputs[:, :count] = np.vstack([*predictors, rows.outcomes.matrix()[:, :count]])


def _key() -> str:
    return source_digest(__file__, kernel.__file__, expansion.__file__)


@summing
def _squared_length(root: np.ndarray, move: np.ndarray) -> float:
    total = 0.0
    for i in range(len(root)):
        product = 0.0
        for j in range(len(move)):
            product += root[i, j] * move[j]
        total += product * product
    return total


@loop
def _find_rows(cumulative: np.ndarray, sample: Sample) -> None:
    """The last row whose bound begins at or before each position, by bisections side by side."""
    rows, positions, width = sample.rows[: sample.filled[0]], sample.positions, len(cumulative) - 1
    for slot in range(len(rows)):
        rows[slot] = 0
    while width > 1:
        half = width // 2
        for slot in range(len(rows)):
            # The sign bit makes a mask, where a comparison would make a branch.
            gap = np.float64(positions[slot] - cumulative[np.uint64(rows[slot] + half)])
            rows[slot] += half & ~(gap.view(np.int64) >> 63)
        width -= half
    for slot, row in enumerate(rows):
        sample.bounds[slot] = cumulative[row + 1] - cumulative[row]


@loop
def _fetch(cumulative: np.ndarray, source: Source, sparse: Sparse, sample: Sample) -> None:
    """Set the bounds of the rows at the positions, and their inputs of `remainder_change`."""
    _find_rows(cumulative, sample)
    rows, inputs, multipliers = sample.rows[: sample.filled[0]], sample.inputs, sample.multipliers
    predictors = len(source.dense_start) - 1
    for k in range(predictors):
        eta, before, after = inputs[k], inputs[predictors + k], inputs[2 * predictors + k]
        for slot in range(len(rows)):
            eta[slot] = before[slot] = after[slot] = 0.0
        for j in range(source.dense_start[k], source.dense_start[k + 1]):
            centre, start, end = multipliers[0, j], multipliers[1, j], multipliers[2, j]
            gather(source.dense, j, rows, sample.column)
            for slot in range(len(rows)):
                x = sample.column[slot]
                eta[slot] += x * centre
                before[slot] += x * start
                after[slot] += x * end
        first = k * ((len(sparse.start) - 1) // predictors)
        for slot in range(len(rows) if len(sparse.entry) else 0):
            for i in range(sparse.start[first + rows[slot]], sparse.start[first + rows[slot] + 1]):
                for side in range(3):
                    product = sparse.entry[i] * multipliers[side, sparse.column[i]]
                    inputs[side * predictors + k, slot] += product
    for j in range(len(source.outcomes)):
        gather(source.outcomes, j, rows, inputs[3 * predictors + j])


def _build() -> Callable:
    sampled_row = jit_formula(kernel.sampled_row)

    @loop
    def run(
        ends: np.ndarray,
        result: np.ndarray,
        root: np.ndarray,
        total: np.ndarray,
        find_changes: np.ndarray,
        sample: Sample,
    ) -> None:
        rate, (function, state) = FLOOR, sample.generator
        result[0] = math.nan
        for side, end in enumerate(ends):
            move = sample.multipliers[1 + side]
            for j in range(len(move)):
                move[j] = end[j] - sample.multipliers[0, j]
            square = _squared_length(root, move)
            if not square <= 1:  # either point rules the sample out, so the choice is symmetric
                return
            rate += square * math.sqrt(square)
        # A Poisson process along the bounds, laid end to end
        position, log_ratio = -math.log1p(-uniform(function, state)) / rate, 0.0
        while position < total[0]:
            count = 0
            while position < total[0] and count < BLOCK:
                sample.positions[count], count = position, count + 1
                position -= math.log1p(-uniform(function, state)) / rate
            sample.filled[0] = count
            call(find_changes[0], VALUE)
            for slot in range(count):
                bound, change = rate * sample.bounds[slot], sample.changes[0, slot]
                if not abs(change) <= bound:
                    result[1] = 1
                log_ratio += sampled_row(bound, change, uniform(function, state))
        result[0] = log_ratio

    return run
