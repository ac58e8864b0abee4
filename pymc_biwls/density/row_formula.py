"""A formula in a family's row mathematics, compiled to give its results row by row."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pytensor.tensor as pt

from pymc_biwls.density.columns import BLOCK, aligned_zeros
from pymc_biwls.density.design import Design
from pymc_biwls.density.row_pass import code_key, row_loop
from pymc_biwls.families.base import Family
from pymc_biwls.native.routine import Routine, copy, loop, source_digest


def bind_formula(
    formula: Callable,
    family: Family,
    design: Design,
    inputs: np.ndarray,
    results: np.ndarray,
    rows: np.ndarray,
) -> Routine:
    """A routine that fills in the first `rows[0]` columns of `results`, times the rows' counts.

    `inputs` has each of the formula's lists over the predictors, then the design's outcomes.
    """
    predictors, outcomes = len(design.is_shared), design.outcomes.count
    digest = source_digest(__file__)
    key = f"{formula.__name__} {code_key(family, design)} {digest}"
    build = partial(_build, formula, family, predictors, len(inputs) - outcomes, len(inputs))
    work = aligned_zeros((len(inputs) + len(results)) * BLOCK)
    return Routine("formula", key, build, [inputs, results, rows, work])


def by_row(
    formula: Callable, family: Family, design: Design, count: int, *lists: np.ndarray
) -> np.ndarray:
    """The `count` results, (count, points, rows), from `lists` of (predictors, points, rows)."""
    shape = lists[0].shape[1:]
    outcomes = design.outcomes.matrix()[:, None, : design.rows]
    inputs = np.concatenate([*lists, np.broadcast_to(outcomes, (len(outcomes), *shape))])
    inputs, results = inputs.reshape(len(inputs), -1), np.empty((count, inputs[0].size))
    bind_formula(formula, family, design, inputs, results, np.array(inputs.shape[1:]))()
    return results.reshape(count, *shape)


def _build(formula: Callable, family: Family, predictors: int, first: int, width: int) -> Callable:
    scalars = [pt.dscalar() for _ in range(width)]
    lists = [scalars[k : k + predictors] for k in range(0, first, predictors)]
    count, *outcomes = scalars[first:]
    graphs = enumerate(formula(family, *lists, outcomes), width)
    compute = row_loop(
        {x: f"work[{k * BLOCK} + i]" for k, x in enumerate(scalars)},
        [],
        {f"work[{k * BLOCK} + i] =": count * graph for k, graph in graphs},
    )

    @loop
    def run(inputs: np.ndarray, results: np.ndarray, rows: np.ndarray, work: np.ndarray) -> None:
        for first in range(0, rows[0], BLOCK):
            count = min(BLOCK, rows[0] - first)
            for k in range(len(inputs)):
                copy(inputs[k][first:], work[k * BLOCK : k * BLOCK + count])
            compute(count, work, work, work)
            for k in range(len(results)):
                copy(work[(width + k) * BLOCK :], results[k][first : first + count])

    return run
