"""Read a log density that is computed row by row as generic families, which are always right."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import ancestors

from pymc_biwls.compat import ops
from pymc_biwls.evaluation import Evaluator, operation
from pymc_biwls.families.generic import generic_family
from pymc_biwls.recognize.forms import Reading
from pymc_biwls.recognize.linear import LinearReader, NotLinear, is_gather
from pymc_biwls.recognize.pointwise import Pointwise, RowsDiffer

_NO_SIGNAL = 20  # so far below its peak, a log density that is not stabilised is rounding error
_MOST_CASES = 32  # each may compile for a few seconds


def read_own_density(name: str, reader: LinearReader, term: Variable) -> list[Reading]:
    """One reading for each set of rows that share a formula, as the censored ones do."""
    pending, readings = [np.arange(reader.inspector.size(term))], []
    while pending:
        rows = pending.pop()
        try:
            readings.append(_read_rows(name, reader, term, rows))
        except RowsDiffer as differ:
            pending += [rows[differ.cases == case] for case in np.unique(differ.cases)]
            if len(pending) + len(readings) > _MOST_CASES:
                raise
    if not any(reading.predictors for reading in readings):
        raise NotLinear(operation(term))
    return [reading for reading in readings if reading.predictors]


def _is_predictor(reader: LinearReader, variable: Variable) -> bool:
    """Go below shifts and scalings, so that each predictor is met once, in its plainest form."""
    kind = operation(variable)
    if is_gather(variable.owner, reader.inspector):
        is_array = variable.dtype.startswith("float") and reader.inspector.size(variable) > 1
        return is_array and (reader.is_linear(variable) or reader.has_coefficients(variable))
    if kind not in (ops.Add, ops.Sub, ops.Mul) or not reader.has_coefficients(variable):
        return False
    varying = [x for x in variable.owner.inputs if reader.inspector.roots(x)]
    # A product is a term if it scales one set of effects, and not a whole predictor.
    sets = [x for x in varying if reader.has_coefficients(x)]
    is_term = all(reader.is_linear(x) and len(reader.inspector.roots(x)) == 1 for x in sets)
    return len(varying) > 1 and (kind is not ops.Mul or is_term)


def _read_rows(name: str, reader: LinearReader, term: Variable, rows: np.ndarray) -> Reading:
    row = Pointwise(reader, partial(_is_predictor, reader))
    output = row.scalar(term, rows).astype("float64")
    used = set(ancestors([output]))
    predictors = [x for x in row.sources if x in used]
    data = {x: column for x, column in row.data.items() if x in used}
    sampled = [x for x in predictors if reader.is_sampled(row.sources[x][0])]
    has_valleys = any(_valleys(output, predictors, sampled, data))
    family = generic_family(name, output, predictors, list(data), has_valleys)
    return Reading(family, [row.form(x) for x in predictors], list(data.values()), rows)


def _valleys(
    log_density: Variable, predictors: list[Variable], sampled: list[Variable], data: dict
) -> Iterator[bool]:
    """For each sampled predictor, whether some row, among a sample, has several peaks in it."""
    grid = np.linspace(-4, 4, 41)[:, None] + 0.013
    columns = [column[:: len(column) // 100 + 1].astype(float) for column in data.values()]
    tables = {x: pt.dmatrix() for x in (*predictors, *data)}
    heights_at = Evaluator(list(tables.values()), [vectorize_graph(log_density, tables)])
    for predictor in sampled:
        values = [grid if x is predictor else 0.3 for x in predictors]
        (heights,) = heights_at(*np.broadcast_arrays(*values, *columns))
        heights = np.where(heights > np.fmax.reduce(heights) - _NO_SIGNAL, heights, -np.inf)
        rim = np.minimum(np.maximum.accumulate(heights), np.maximum.accumulate(heights[::-1])[::-1])
        yield bool((np.isfinite(heights) & (heights < rim - 1e-3)).any())
