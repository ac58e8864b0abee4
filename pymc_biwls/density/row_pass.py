"""One pass over a likelihood's rows: predictors, row mathematics and scores, block by block."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_biwls.compat import define
from pymc_biwls.density import design as design_module
from pymc_biwls.density import many_classes
from pymc_biwls.density.columns import BLOCK, aligned_zeros, load_blocks
from pymc_biwls.density.design import Design, SparseEntries
from pymc_biwls.families import SOURCE_FILES
from pymc_biwls.families.base import Family
from pymc_biwls.families.envelope import Span
from pymc_biwls.families.expansion import weight_pairs
from pymc_biwls.native import routine
from pymc_biwls.native.routine import GRADIENT, ORDER, WEIGHTS, Routine, bind, call, loop, summing
from pymc_biwls.native.scalar_code import ScalarCode
from pymc_biwls.native.user_code import graph_key
from pymc_biwls.native.vector_math import VECTORS, log1p_unit


class Blocks(NamedTuple):
    """Stored columns, or room for one block of borrowed ones, which the `loaders` fill."""

    dense: np.ndarray
    dense_start: np.ndarray
    outcomes: np.ndarray
    loaders: np.ndarray
    loading: np.ndarray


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
    extent = np.array([blocks.start, blocks.stop, design.rows, design.model_rows])
    loading, loaders = np.zeros(2, dtype=np.int64), []
    arrays = [
        aligned_zeros(1, x.count, BLOCK) if design.is_borrowed else x.blocks
        for x in (design.dense, design.outcomes)
    ]
    for columns, block in zip((design.dense, design.outcomes), arrays, strict=True):
        loaders += [bind(load_blocks, columns.table, loading, block)] if design.is_borrowed else []
    handles = np.array([loader.handle for loader in loaders], dtype=np.int64)
    dense, data = arrays[0], arrays[1].reshape(-1, design.outcomes.count * BLOCK)
    if not design.is_borrowed and design.rows < min(BLOCK, design.dense.count):
        # Few rows at a block's stride would crowd into a part of the cache.
        dense = np.ascontiguousarray(dense[..., : design.rows + -design.rows % VECTORS])
    rows = Blocks(dense, design.dense_start, data, handles, loading)
    work = aligned_zeros((2 * predictors + 2) * BLOCK)
    weights = weights.reshape(-1, weights.shape[1] * BLOCK)
    arguments = ORDER, extent, rows, design.entries, multipliers, sums, weights, work
    build = partial(_build, family, design.is_shared, outcomes)
    found = Routine("rows", f"{design.is_shared} {code_key(family, design)}", build, arguments)
    found.parts = design, *loaders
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
        __file__, design_module.__file__, many_classes.__file__, *SOURCE_FILES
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
        design: Blocks,
        sparse: SparseEntries,
        multipliers: np.ndarray,
        sums: np.ndarray,
        weights: np.ndarray,
        work: np.ndarray,
    ) -> None:
        first, stop, rows, is_merged = extent[0], extent[1], extent[2], extent[2] < extent[3]
        dense_start = design.dense_start
        entry_start, entry_slot, entry_column, entry_value = sparse
        log_f, scores = sums[:1], sums[1:]
        residuals = work[predictors * BLOCK :]
        for block in range(first, stop):
            count = min(BLOCK, rows - block * BLOCK)
            design.loading[0], design.loading[1] = block * BLOCK, block * BLOCK + count
            for loader in design.loaders:
                call(loader, order)
            held = 0 if len(design.loaders) else block
            dense, data = design.dense[held], design.outcomes[held]
            padded = count + -count % VECTORS
            entries = range(np.uint64(entry_start[block]), np.uint64(entry_start[block + 1]))
            for k in range(predictors):
                span = dense_start[k], dense_start[k + 1]
                _predict(dense, span, multipliers, work[k * BLOCK :], padded)
            for entry in entries:
                work[entry_slot[entry]] += entry_value[entry] * multipliers[entry_column[entry]]

            if order == GRADIENT:
                gradient_rows(count, work, data, weights[block])
            else:
                value_rows(count, work, data, weights[block])
                terms, factors = (
                    residuals[predictors * BLOCK :],
                    residuals[(predictors + 1) * BLOCK :],
                )
                if has_factor and is_merged:
                    _add_counted_logs(factors, data, terms, count)
                elif has_factor:
                    log_f[0] += _log_product(factors, count)
                log_f[0] += _sum(terms, count)
            if order == WEIGHTS:
                weight_rows(count, work, data, weights[block])

            for k in range(predictors):
                span = dense_start[k], dense_start[k + 1]
                _collect(dense, span, residuals[k * BLOCK :], scores, count)
            for entry in entries:
                scores[entry_column[entry]] += entry_value[entry] * residuals[entry_slot[entry]]

    return run


# Four columns at a time: one column would spend its time on loading and storing the other operand.


@summing
def _predict(
    block: np.ndarray, span: tuple[int, int], beta: np.ndarray, eta: np.ndarray, count: int
) -> None:
    j, stop = span
    for i in range(count):
        eta[i] = 0.0
    while j + 4 <= stop:
        x0, x1, x2, x3 = block[j], block[j + 1], block[j + 2], block[j + 3]
        b0, b1, b2, b3 = beta[j], beta[j + 1], beta[j + 2], beta[j + 3]
        for i in range(count):
            eta[i] += b0 * x0[i] + b1 * x1[i] + b2 * x2[i] + b3 * x3[i]
        j += 4
    while j < stop:
        x0, b0 = block[j], beta[j]
        for i in range(count):
            eta[i] += b0 * x0[i]
        j += 1


@summing
def _collect(
    block: np.ndarray, span: tuple[int, int], residual: np.ndarray, scores: np.ndarray, count: int
) -> None:
    j, stop = span
    while j + 4 <= stop:
        x0, x1, x2, x3 = block[j], block[j + 1], block[j + 2], block[j + 3]
        s0 = s1 = s2 = s3 = 0.0
        for i in range(count):
            s0 += x0[i] * residual[i]
            s1 += x1[i] * residual[i]
            s2 += x2[i] * residual[i]
            s3 += x3[i] * residual[i]
        scores[j] += s0
        scores[j + 1] += s1
        scores[j + 2] += s2
        scores[j + 3] += s3
        j += 4
    while j < stop:
        x0, s0 = block[j], 0.0
        for i in range(count):
            s0 += x0[i] * residual[i]
        scores[j] += s0
        j += 1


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
