"""One pass over a likelihood's rows: predictors, row mathematics and scores, block by block."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_biwls.compat import define
from pymc_biwls.density import many_classes, products
from pymc_biwls.density.columns import BLOCK, aligned_zeros
from pymc_biwls.density.design import Design
from pymc_biwls.density.products import Place, bind_products
from pymc_biwls.families import SOURCE_FILES
from pymc_biwls.families.base import Family
from pymc_biwls.families.envelope import Span
from pymc_biwls.families.expansion import weight_pairs
from pymc_biwls.native import routine
from pymc_biwls.native.routine import GRADIENT, ORDER, WEIGHTS, Routine, call, loop, summing
from pymc_biwls.native.scalar_code import ScalarCode
from pymc_biwls.native.user_code import graph_key
from pymc_biwls.native.vector_math import VECTORS, clear, log1p_unit


class Handles(NamedTuple):
    """Of the routines in `Products`."""

    begin: np.ndarray
    around: np.ndarray
    end: np.ndarray


def bind_pass(
    family: Family,
    design: Design,
    blocks: range,
    multipliers: np.ndarray,
    sums: np.ndarray,
    weights: np.ndarray,
) -> Routine:
    """A routine that adds some blocks' log density, then each column's score, to `sums`.

    At the order `WEIGHTS` it adds the rows' to `weights`.
    """
    outcomes, predictors = design.outcomes.count - 1, len(design.is_shared)
    place = Place(np.zeros(1, int), *np.zeros((2, 2), int))
    work = aligned_zeros((2 * predictors + 2) * BLOCK)
    *stages, data, tile = bind_products(design, place, multipliers, sums[1:], work)
    handles = Handles(*(np.array([x.handle for x in stage], np.int64) for stage in stages))
    extent = np.array([blocks.start, blocks.stop, design.rows, design.model_rows, tile])
    data, weights = (x.reshape(-1, x.shape[1] * BLOCK) for x in (data, weights))
    arguments = ORDER, extent, place, handles, data, sums, weights, work
    build = partial(_build, family, design.is_shared, outcomes)
    found = Routine("rows", f"{design.is_shared} {code_key(family, design)}", build, arguments)
    found.parts = design, stages
    return found


def room_for_weights(family: Family, design: Design) -> np.ndarray:
    count = len(design.is_shared)
    count = count if many_classes.is_looped(family, count) else len(weight_pairs(count))
    return np.zeros((design.blocks, count, BLOCK))


def log_density(family: Family, design: Design, multipliers: np.ndarray) -> float:
    """Of all the rows, in a pass of their own."""
    sums, weights = np.zeros(1 + design.columns), room_for_weights(family, design)
    bind_pass(family, design, range(design.blocks), multipliers.copy(), sums, weights)()
    return sums[0]


def code_key(family: Family, design: Design) -> str:
    """For the cache of routines that are built from a family's graphs."""
    counts = len(design.is_shared), design.outcomes.count - 1
    digest = routine.source_digest(
        __file__, products.__file__, many_classes.__file__, *SOURCE_FILES
    )
    return f"{family.name} {family.link} {_family_key(family, *counts)} {counts} {BLOCK} {digest}"


@lru_cache(maxsize=64)
def _family_key(family: Family, predictors: int, outcomes: int) -> str:
    """Our own families are in the source digest. One from elsewhere is known by its graph."""
    modules = {
        getattr(part, "__module__", "")
        for part in (getattr(family.row, "func", family.row), *getattr(family.row, "args", ()))
        if callable(part)
    }
    if family.is_generic or all(module.startswith("pymc_biwls.families.") for module in modules):
        return str(family.generic_key)
    inputs = [pt.dscalar() for _ in range(predictors + outcomes)]
    row = family.row(*inputs)
    outputs = [row.log_density, *row.scores, *row.weights.values(), row.factor]
    if family.envelope:
        spans = [Span(eta, eta**2) for eta in inputs[:predictors]]
        outputs += family.envelope(*spans, *inputs[predictors:]).parts()
    graphs = [pt.as_tensor(output) for output in outputs if output is not None]
    return f"{list(row.weights)} {graph_key(inputs, graphs)}"


def row_loop(
    inputs: dict[Variable, str], shared: list[Variable], stores: dict[str, Variable]
) -> Callable:
    """A function that runs one statement for each of `stores` on the rows of a block."""
    code = ScalarCode(inputs, list(stores.values()), fixed=shared)
    body = [*code.in_loop, *map("{} {}".format, stores, code.results, strict=True)]
    lines = ["def rows(count, work, data, weights):", *code.before_loop, "for i in range(count):"]
    source = "\n    ".join([*lines, *(f"    {statement}" for statement in body)])
    return loop(define(source, "rows", code.names), may_allocate=True)  # PyTensor's own might


def _row_loops(family: Family, is_shared: tuple[bool, ...], outcome_count: int) -> tuple:
    """For the scores, for the log density too, and for the weights; and if there is a factor."""
    predictors = len(is_shared)
    etas = [pt.dscalar() for _ in is_shared]
    count, *outcomes = data = [pt.dscalar() for _ in range(1 + outcome_count)]
    inputs = {
        eta: f"work[{k * BLOCK}{'' if is_shared[k] else ' + i'}]" for k, eta in enumerate(etas)
    }
    inputs |= {column: f"data[{k * BLOCK} + i]" for k, column in enumerate(data)}
    shared = [eta for eta, flag in zip(etas, is_shared, strict=True) if flag]
    row = family.row(*etas, *outcomes)

    def stores(statement: str, values: dict[int, Variable]) -> dict[str, Variable]:
        return {statement.format(k * BLOCK): count * value for k, value in values.items()}

    score_stores = stores("work[{} + i] =", dict(enumerate(row.scores, predictors)))
    value_stores = stores("work[{} + i] =", {2 * predictors: row.log_density})
    if has_factor := row.factor is not None:
        value_stores[f"work[{(2 * predictors + 1) * BLOCK} + i] ="] = row.factor
    pairs = weight_pairs(predictors)
    weights = {pairs.index(pair): weight for pair, weight in row.weights.items()}
    gradient_rows = row_loop(inputs, shared, score_stores)
    value_rows = row_loop(inputs, shared, score_stores | value_stores)
    weight_rows = row_loop(inputs, shared, stores("weights[{} + i] +=", weights))
    return gradient_rows, value_rows, weight_rows, has_factor


def _build(family: Family, is_shared: tuple[bool, ...], outcome_count: int) -> Callable:
    # `work` holds a block of each predictor, of each score, of the log density and of its factor.
    predictors = len(is_shared)
    gradient_rows, value_rows, weight_rows, has_factor = (
        (*many_classes.ROW_LOOPS, False)
        if many_classes.is_looped(family, predictors)
        else _row_loops(family, is_shared, outcome_count)
    )

    @loop
    def run(
        order: int,
        extent: np.ndarray,
        place: Place,
        handles: Handles,
        outcomes: np.ndarray,
        log_f: np.ndarray,
        weights: np.ndarray,
        work: np.ndarray,
    ) -> None:
        rows, is_merged, tile = extent[2], extent[2] < extent[3], extent[4]
        terms, factors = work[2 * predictors * BLOCK :], work[(2 * predictors + 1) * BLOCK :]
        for block in range(extent[0], extent[1]):
            count, data = min(BLOCK, rows - block * BLOCK), outcomes[min(block, len(outcomes) - 1)]
            place.block[0] = block
            place.rows[0], place.rows[1] = block * BLOCK, block * BLOCK + count
            for k in range(predictors):
                clear(work[k * BLOCK : k * BLOCK + count + -count % VECTORS])
            for handle in handles.begin:
                call(handle, order)

            for first in range(0, count, tile):
                length = min(tile, count - first)
                place.tile[0], place.tile[1] = first, first + length
                own = length, work[first:], data[first:], weights[block, first:]
                call(handles.around[0], order)
                if order == GRADIENT:
                    gradient_rows(*own)
                else:
                    value_rows(*own)
                if order == WEIGHTS:
                    weight_rows(*own)
                call(handles.around[1], order)

            for handle in handles.end:
                call(handle, order)
            if order != GRADIENT:
                if has_factor and is_merged:
                    _add_counted_logs(factors, data, terms, count)
                elif has_factor:
                    log_f[0] += _log_product(factors, count)
                log_f[0] += _sum(terms, count)

    return run


@summing
def _log_product(factors: np.ndarray, count: int) -> float:
    product = 1.0
    for i in range(count):
        product *= factors[i]
    return math.log(product)


@loop
def _add_counted_logs(
    factors: np.ndarray, counts: np.ndarray, terms: np.ndarray, count: int
) -> None:
    for i in range(count):
        terms[i] -= counts[i] * log1p_unit(1.0 / factors[i] - 1.0)


@summing
def _sum(values: np.ndarray, count: int) -> float:
    total = 0.0
    for i in range(count):
        total += values[i]
    return total
