"""A Poisson sample of the light rows, each drawn at a rate that bounds its remainder's change."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymc_biwls.density import columns
from pymc_biwls.density.columns import BLOCK, gather
from pymc_biwls.density.design import Design
from pymc_biwls.density.layout import Bounds
from pymc_biwls.density.row_formula import bind_formula
from pymc_biwls.families import expansion
from pymc_biwls.families.base import Family
from pymc_biwls.families.expansion import FLOOR, remainder_change
from pymc_biwls.mcmc import kernel
from pymc_biwls.native.routine import (
    VALUE,
    Routine,
    call,
    generator_addresses,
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
    """Room for a block of drawn rows, and the routine that takes their `inputs` to `changes`."""

    handle: np.ndarray
    filled: np.ndarray
    positions: np.ndarray
    rows: np.ndarray
    column: np.ndarray
    inputs: np.ndarray
    changes: np.ndarray
    multipliers: np.ndarray
    """The centre, and the moves from it to the state and to the proposal."""
    generator: np.ndarray


def bind_sample(
    family: Family,
    whole: Design,
    centre: np.ndarray,
    bounds: Bounds,
    rng: np.random.Generator,
    ends: np.ndarray,
    result: np.ndarray,
) -> Routine:
    """A routine that judges the move between two rows of multipliers, the `ends`.

    `result[0]` becomes the sample's term of the log Hastings ratio, or NaN if an end is beyond the
    bounds' reach. `result[1]` becomes the number of any row whose bound fails.
    """
    inputs = np.zeros((3 * len(whole.sparse) + whole.outcomes.count, BLOCK))
    filled, changes = np.zeros(1, int), np.zeros((1, BLOCK))
    formula = bind_formula(remainder_change, family, whole, inputs, changes, filled)
    sample = Sample(
        handle=np.array([formula.handle]),
        filled=filled,
        positions=np.zeros(BLOCK),
        rows=np.zeros(BLOCK, int),
        column=np.zeros(BLOCK),
        inputs=inputs,
        changes=changes,
        multipliers=np.tile(centre, (3, 1)),
        generator=generator_addresses(rng),
    )
    source = Source(whole.dense.table, whole.dense_start, whole.outcomes.table)
    arguments = ends, result, bounds.root, bounds.cumulative, source, whole.stacked_sparse, sample
    routine = Routine("row_sample", _key(), _build, arguments)
    routine.parts = formula, whole, rng
    return routine


def _key() -> str:
    return source_digest(__file__, kernel.__file__, columns.__file__, expansion.__file__)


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


@loop
def _fetch(source: Source, sparse: Sparse, sample: Sample) -> None:
    """Set the inputs of `remainder_change`."""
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
        cumulative: np.ndarray,
        source: Source,
        sparse: Sparse,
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
        while position < cumulative[-1]:
            count = 0
            while position < cumulative[-1] and count < BLOCK:
                sample.positions[count], count = position, count + 1
                position -= math.log1p(-uniform(function, state)) / rate
            sample.filled[0] = count
            _find_rows(cumulative, sample)
            _fetch(source, sparse, sample)
            call(sample.handle[0], VALUE)
            for slot in range(count):
                row, change = sample.rows[slot], sample.changes[0, slot]
                bound = rate * (cumulative[row + 1] - cumulative[row])
                if not abs(change) <= bound:
                    result[1] = row
                log_ratio += sampled_row(bound, change, uniform(function, state))
        result[0] = log_ratio

    return run
