"""Say which datum rules out a finite log density, if one does."""

from typing import Any

import numpy as np
import scipy.sparse as sp
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_biwls.compat import ops
from pymc_biwls.errors import InvalidDataError, quoted
from pymc_biwls.evaluation import constant, evaluate, operation, stabilised
from pymc_biwls.recognize.inspection import data_in
from pymc_biwls.recognize.model_graph import ModelGraph

_ARITHMETIC = (ops.Add, ops.Sub, ops.Mul, ops.Neg, ops.Sqr, ops.Pow)
_NARROW = ("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32")


def check_data(graph: ModelGraph, first_row: int) -> None:
    """Raise `InvalidDataError` for a row that has a NaN or infinite predictor, or is impossible."""
    for name, term in graph.terms.items():
        if name in graph.values:
            continue
        _check_finite(name, graph, first_row)
        _check_casts(name, graph, first_row)
        _check_narrow_arithmetic(name, graph)
        bad = ~np.isfinite(evaluate([term], graph.inspector.point)[0])
        if bad.any():
            bad &= _always_bad(stabilised([term])[0], graph)
        if bad.any():
            index = np.argwhere(np.atleast_1d(bad))[0]
            raise InvalidDataError(_impossible(name, graph, index, first_row))


def _check_finite(name: str, graph: ModelGraph, first_row: int) -> None:
    """An infinite bound or offset is fine. One that spoils the log density at zero is not."""
    term = graph.terms[name]
    for source in data_in([term]):
        stored = constant(source)
        data: Any = stored.tocoo() if sp.issparse(stored) else np.asarray(stored)
        entries: Any = data.data if sp.issparse(data) else data
        if data.dtype.kind != "f" or entries.size < 2 or np.isfinite(entries).all():
            continue
        broken = ~np.isfinite(entries)
        places = np.transpose(data.coords)[broken] if sp.issparse(data) else np.argwhere(broken)
        zeros = {x: np.zeros_like(start) for x, start in graph.inspector.point.items()}
        spoiled = np.atleast_1d(~np.isfinite(evaluate([term], zeros)[0]))
        axis = data.shape.index(len(spoiled)) if len(spoiled) in data.shape else 0
        counts = np.full(len(places), spoiled.any())
        if data.shape[axis] == len(spoiled):
            counts = spoiled.reshape(len(spoiled), -1).any(axis=1)[places[:, axis]]
        if counts.any():
            first = np.flatnonzero(counts)[places[counts, axis].argmin()]
            places[first, axis] += first_row
            what = f"The data '{source.name}'" if source.name else "A predictor"
            if source is graph.observed.get(name):
                what = "The outcome"
            raise InvalidDataError(
                f"{what} of '{name}' has the "
                f"value {entries[broken][first]} in row {places[first, axis]} "
                f"(at index {places[first].tolist()}). Drop or impute that row."
            )


def _check_casts(name: str, graph: ModelGraph, first_row: int) -> None:
    """PyMC casts a discrete outcome, or a number of trials, to integers without a word."""
    if name not in graph.observed:
        return
    for variable in (graph.observed[name], *graph.distributions[name].parameters):
        while operation(variable) is ops.DimShuffle:
            variable = variable.owner.inputs[0]
        source = variable
        while operation(source) in (ops.Cast, ops.DimShuffle):
            source = source.owner.inputs[0]
        if source is variable or "int" not in variable.dtype or graph.inspector.roots(source):
            continue
        before, after = (np.ravel(constant(x)) for x in (source, variable))
        if (changed := np.flatnonzero(before != after)).size:
            first = changed[0]
            row = first_row + first // (before.size // (np.shape(constant(source)) or (1,))[0])
            raise InvalidDataError(
                f"'{name}' needs integers, and PyMC's cast turns the {before[first]} in row {row} "
                f"into {after[first]}. Round such data, or use a continuous distribution; PyMC "
                "keeps counts past 2**31 only if they are given as floats."
            )


def _check_narrow_arithmetic(name: str, graph: ModelGraph) -> None:
    """On `pm.Data`, True + True or an overflow gives one result in NumPy and another in Numba."""
    for variable in ancestors([graph.terms[name]]):
        is_arithmetic = operation(variable) in _ARITHMETIC
        if not is_arithmetic or variable.dtype not in _NARROW or graph.inspector.roots(variable):
            continue
        if sources := [x.name for x in data_in([variable]) if isinstance(x, SharedVariable)]:
            wide = variable.owner.op(*(x.astype("float64") for x in variable.owner.inputs))
            if not np.array_equal(*evaluate([variable, wide])):
                raise InvalidDataError(
                    f"In '{name}', arithmetic on {quoted(sources)} gives results that do not fit "
                    f"{variable.dtype}, and PyTensor's backends disagree about those. Convert the "
                    "data with .astype(int), or write 'or' as |."
                )


def _always_bad(term: Variable, graph: ModelGraph) -> np.ndarray:
    rng = np.random.default_rng(0)
    bad = np.array(True)
    for keep, shift, spread in [(1, 0, 0), (0, 0, 0), (0, 1, 0), (0, -1, 0), *[(1, 0, 1)] * 4]:
        point = {
            x: (keep * start + shift + spread * rng.uniform(-1, 1, start.shape)).astype(x.dtype)
            if x.dtype.startswith("float")
            else keep * start + (shift > 0)
            for x, start in graph.inspector.point.items()
        }
        bad = bad & ~np.isfinite(evaluate([term], point)[0])
    return bad


def _impossible(name: str, graph: ModelGraph, index: np.ndarray, first_row: int) -> str:
    observed = graph.observed.get(name)
    outcome = ""
    if observed is not None:
        values = np.atleast_1d(constant(observed))
        inside = np.minimum(index[-values.ndim :], np.array(values.shape[: len(index)]) - 1)
        outcome = f", where it is observed as {values[tuple(inside)]}"
    return (
        f"'{name}' has zero probability in row {first_row + index[0]}{outcome}. Check that the "
        "outcome is one that its distribution can take, and that the row's other data are valid. "
        "If the support depends on a variable, give that an initval at which the row is possible."
    )
