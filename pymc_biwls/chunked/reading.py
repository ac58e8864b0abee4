"""Read the model on some of the rows, to the same columns whichever they are.

The same *anchor* rows follow each piece. Once they have an entry in every column that any row has,
a piece adds no column and drops none, and how the anchors are read shows that.
"""

import gc
import threading
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from pymc import Model
from pytensor.compile import SharedVariable

from pymc_biwls.chunked.pieces import Piece, Rows, length, stacked, taken
from pymc_biwls.errors import InvalidDataError, UnsupportedModelError, quoted, refusing
from pymc_biwls.evaluation import constant, evaluate
from pymc_biwls.recognize.inspection import data_in
from pymc_biwls.recognize.model_graph import ModelGraph
from pymc_biwls.recognize.reader import Recognition, recognize
from pymc_biwls.regression import Likelihood

_LEAST_ANCHORS = 64
_NUDGE = 0.01  # from the initial point: it wakes every coefficient, and saturates no link
_NAME_ALL = "Each array with a row for each observation must be a pm.Data that data= names."
_reading = threading.RLock()  # PyTensor's settings and PyMC's context are global


@contextmanager
def _leaving_no_garbage() -> Iterator[None]:
    """A graph's cycles hold a piece's rows. Once old, they would wait long for the collector."""
    with _reading:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            gc.collect(0)
            if was_enabled:
                gc.enable()


class Reader(NamedTuple):
    model: bytes
    anchors: Rows
    fingerprint: np.ndarray | None = None
    """Of the anchors as the driver read them, once the first pass has checked every row."""

    @classmethod
    def of(cls, model: Model, rows: Rows) -> Reader:
        """With anchors enough that no piece is as short as an array of coefficients."""
        for name, values in rows.items():
            if not isinstance(variable := model.named_vars.get(name), SharedVariable):
                known = quoted(x.name for x in model.data_vars) or "none"
                raise ValueError(
                    f"data names '{name}', which is no pm.Data. The model has {known}."
                )
            if (found := values.shape[1:]) != (wanted := variable.get_value().shape[1:]):
                raise InvalidDataError(
                    f"A row of '{name}' has the shape {wanted} in the model, and {found} in data."
                )
        with refusing("read the model's variables"):
            size = sum(value.size for value in ModelGraph(model).initial_point.values())
        return cls(cloudpickle.dumps(model), taken(rows, np.zeros(_LEAST_ANCHORS + 2 * size, int)))

    def anchored_by(self, piece: Piece) -> Reader:
        """With more anchors, which leave no column of the whole data empty."""
        reader = self._replace(anchors=stacked(piece.rows, self.anchors))
        return reader._replace(fingerprint=_fingerprint(reader.likelihoods(piece), piece))

    def recognition(self, piece: Piece) -> Recognition:
        """Of the model on a piece's rows and then the anchors."""
        try:
            return self._recognition(piece)
        except UnsupportedModelError as error:

            def fails(count: int) -> bool:
                return _fails(self._recognition, Piece(0, taken(piece.rows, slice(count))))

            count = bisect_left(range(length(piece.rows)), True, key=fails)
            row, cause = piece.first_row + count - 1, error.__cause__ or error
            if not count and (advice := self._missing_arrays()):
                message = f"The model does not fit the data ({str(cause).strip()}). {advice}"
                raise UnsupportedModelError(message) from error
            if not count:
                raise
            raise InvalidDataError(f"Row {row} of the data cannot be read: {cause}") from error

    def _missing_arrays(self) -> str:
        """Advice, if the model can be read as it was written, and so fails only on other rows."""
        if _fails(recognize, model := cloudpickle.loads(self.model)):
            return ""
        shape = model[next(iter(self.anchors))].get_value().shape[:1]
        others = [x for x in model.data_vars if x.name not in self.anchors]
        names = quoted(x.name for x in others if constant(x).shape[:1] == shape)
        return f"{_NAME_ALL} It lacks {names}." if names else _NAME_ALL

    def _recognition(self, piece: Piece) -> Recognition:
        rows = stacked(piece.rows, self.anchors)
        first_unchecked = piece.first_row if self.fingerprint is None else None
        with _reading:
            return recognize(self._model_on(rows, piece.first_row), first_row=first_unchecked)

    def _model_on(self, rows: Rows, first_row: int = 0) -> Model:
        set_rows(model := cloudpickle.loads(self.model), rows, first_row)
        return model

    def likelihoods(self, piece: Piece) -> dict[int, Likelihood]:
        """As `in_chunks` gives them, with the anchors' rows last."""
        with _leaving_no_garbage():
            found = in_chunks(self.recognition(piece), piece.rows)
        if self.fingerprint is not None:
            own, expected = _fingerprint(found, piece), self.fingerprint
            if own.shape != expected.shape or not np.allclose(own, expected, rtol=1e-7, atol=0):
                raise _tied(quoted(likelihood.name for likelihood in found.values()))
        return found

    def check_apart(self, rows: Rows) -> None:
        """Raise if a term changes in the company of other rows, or with their order."""
        rng, rows = np.random.default_rng(0), stacked(rows, self.anchors)
        some = rng.permutation(count := length(rows))[: count // 3]
        with _reading, refusing("read the model on other rows"):
            graphs = [ModelGraph(self._model_on(x)) for x in (rows, taken(rows, some))]
            whole, part = map(_nudged_terms, graphs)
        for name, term in whole.items():
            has_rows = name not in graphs[0].values and term.shape[:1] == (count,)
            term = term[some] if has_rows else term
            if term.shape != part[name].shape:
                raise UnsupportedModelError(
                    f"'{name}' grows with the rows. With data=, only a likelihood may do that, and "
                    "along its first axis."
                )
            if not np.allclose(term, part[name], rtol=1e-9, atol=1e-12, equal_nan=True):
                raise _tied(quoted([name]))


def _fails(read: Callable[[Any], Recognition], source: Model | Piece) -> bool:
    try:
        with _reading:
            read(source)
    except ValueError:
        return True
    return False


def as_labelled(model: Model, data: Mapping[str, Any]) -> dict[str, Any]:
    """With a frame's columns in the order of the model's labels, if they are the same labels."""
    if not isinstance(data, Mapping) or not data:
        raise TypeError("data must be a dict from the names of pm.Data to arrays or frames.")
    ordered = dict(data)
    for name, values in data.items():
        dims = model.named_vars_to_dims.get(name, ())
        labels = list(model.coords.get(dims[1]) or ()) if len(dims) == 2 else []
        if labels and Counter(labels) == Counter(getattr(values, "columns", ())):
            ordered[name] = values[labels]
    return ordered


def set_rows(model: Model, rows: Rows, first_row: int = 0) -> None:
    """As `pm.set_data` does, but with no copy, and no labels for the rows."""
    for name, values in rows.items():
        with np.errstate(invalid="ignore"):
            cast = values.astype(model[name].dtype, copy=False)
        if cast.dtype.kind != "f" and len(changed := np.argwhere(cast != values)):
            value, row = values[tuple(changed[0])], first_row + changed[0, 0]
            raise InvalidDataError(
                f"'{name}' is missing in row {row}. Drop that row."
                if np.isnan(value)
                else f"'{name}' holds {cast.dtype} in the model, and has {value} in row {row}."
            )
        model[name].set_value(cast, borrow=True)
        for dim in model.named_vars_to_dims.get(name, ())[:1]:
            if isinstance(size := model.dim_lengths.get(dim), SharedVariable):
                size.set_value(len(values))


def in_chunks(recognition: Recognition, rows: Rows) -> dict[int, Likelihood]:
    """The likelihoods that have the data's rows, by number, with those rows for `origins`."""
    graph, found = recognition.graph, {}
    sources = [graph.model[name] for name in rows]
    count = len(sources[0].get_value(borrow=True))
    for number, likelihood in enumerate(recognition.regression.likelihoods):
        term = graph.terms[likelihood.name]
        if not set(sources).isdisjoint(data_in([term])):
            origins = (
                np.arange(likelihood.rows) if likelihood.origins is None else likelihood.origins
            )
            each = max(graph.inspector.size(term) // count, 1)
            found[number] = likelihood._replace(origins=origins // each)
    return found


def own_rows(likelihood: Likelihood, piece: Piece) -> int:
    """How many of a likelihood's rows come before the anchors'."""
    assert likelihood.origins is not None
    return int(likelihood.origins.searchsorted(length(piece.rows)))


def _fingerprint(likelihoods: dict[int, Likelihood], piece: Piece) -> np.ndarray:
    rng, numbers = np.random.default_rng(0), list[Any]()
    for likelihood in likelihoods.values():
        anchors = likelihood.take(slice(own_rows(likelihood, piece), None))
        for dense, sparse, *_ in anchors.predictors:
            mixed = sum(rng.random() * abs(1.0 * column) for column in dense)
            numbers += (
                [len(dense), *sparse.shape],
                mixed + abs(sparse) @ rng.random(sparse.shape[1]),
            )
        numbers += anchors.outcomes
    return np.concatenate(numbers, dtype=float)


def _nudged_terms(graph: ModelGraph) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    point = {
        x: (start + rng.uniform(-_NUDGE, _NUDGE, start.shape)).astype(x.dtype)
        for x, start in graph.inspector.point.items()
    }
    terms = {name: term for name, term in graph.terms.items() if graph.inspector.roots(term)}
    return dict(zip(terms, map(np.asarray, evaluate(list(terms.values()), point)), strict=True))


def _tied(names: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"The log density of {names} ties rows together, as x - x.mean() or a lag does, so it "
        "would differ from chunk to chunk. Compute such a column or number with Dask first."
    )
