"""Find a point of finite log density, or say which datum rules one out."""

import numpy as np
import scipy.sparse as sp
from pytensor.graph.basic import Variable
from pytensor.graph.rewriting.utils import rewrite_graph

from pymc_biwls.errors import InvalidDataError
from pymc_biwls.native.interpreter import evaluate
from pymc_biwls.recognize.graphs import constant, data_in
from pymc_biwls.recognize.model_graph import ModelGraph


def check_data(graph: ModelGraph) -> None:
    """Raise `InvalidDataError` if some row is impossible at every one of a few points."""
    for name, term in graph.terms.items():
        if name in graph.values:
            continue
        bad = ~np.isfinite(evaluate([term], graph.graphs.point)[0])
        if bad.any():
            bad &= _always_bad(rewrite_graph(term, include=("canonicalize", "stabilize")), graph)
        if bad.any():
            raise InvalidDataError(_describe(name, graph, np.argwhere(np.atleast_1d(bad))[0]))


def _always_bad(term: Variable, graph: ModelGraph) -> np.ndarray:
    rng = np.random.default_rng(0)
    bad = np.array(True)
    for keep, shift, spread in [(1, 0, 0), (0, 0, 0), (0, 1, 0), (0, -1, 0), *[(1, 0, 1)] * 4]:
        point = {
            x: (keep * start + shift + spread * rng.uniform(-1, 1, start.shape)).astype(x.dtype)
            if x.dtype.startswith("float")
            else start
            for x, start in graph.graphs.point.items()
        }
        bad = bad & ~np.isfinite(evaluate([term], point)[0])
    return bad


def _describe(name: str, graph: ModelGraph, index: np.ndarray) -> str:
    term = graph.terms[name]
    rows = (graph.graphs.shape(term) or (1,))[0]
    observed = graph.observed.get(name)
    for source in data_in([term]):
        data = constant(source)
        data = data.tocoo() if sp.issparse(data) else np.asarray(data)
        if source is observed or data.dtype.kind != "f" or not data.ndim or data.shape == (1,):
            continue
        broken = ~np.isfinite(data.data if sp.issparse(data) else data)
        places = np.transpose(data.coords)[broken] if sp.issparse(data) else np.argwhere(broken)
        if rows in data.shape:
            places = places[places[:, data.shape.index(rows)] == index[0]]
        if len(places):
            value = (data.tocsr() if sp.issparse(data) else data)[tuple(places[0])]
            what = f"The data '{source.name}'" if source.name else "A predictor"
            row = index[0] if rows in data.shape else places[0][0]
            return (
                f"{what} of '{name}' has the value {value} in row {row} "
                f"(at index {places[0].tolist()}). Drop or impute that row."
            )
    outcome = ""
    if observed is not None:
        values = np.atleast_1d(constant(observed))
        inside = np.minimum(index[-values.ndim :], np.array(values.shape[: len(index)]) - 1)
        outcome = f", where it is observed as {values[tuple(inside)]}"
    return (
        f"'{name}' has zero probability in row {index[0]}{outcome}. Check that the outcome is one "
        "that its distribution can take, and that the row's other data are valid."
    )
