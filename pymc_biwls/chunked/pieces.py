"""The user's Dask arrays and frames as pieces of rows, and passes over those."""

import operator
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import batched, pairwise
from typing import Any, NamedTuple

import numpy as np
from pandas.api.types import is_numeric_dtype

from pymc_biwls.errors import InvalidDataError, listed, quoted
from pymc_biwls.heartbeat import log

try:
    import dask
    import dask.array as da
    from dask.diagnostics import ProgressBar
    from distributed import futures_of, progress
except ImportError as error:
    raise ModuleNotFoundError(
        "sample(data=...) needs Dask. In a clone of the project, install its extra: "
        'pip install ".[dask]".'
    ) from error

Rows = dict[str, np.ndarray]
"""By the name of each `pm.Data`."""

_FAN_IN = 4  # results that are merged at a time, and so wait in memory together


class Piece(NamedTuple):
    first_row: int
    """Its number in the whole."""
    rows: Rows


def length(rows: Rows) -> int:
    return len(next(iter(rows.values())))


def taken(rows: Rows, chosen: slice | np.ndarray) -> Rows:
    return {name: values[chosen] for name, values in rows.items()}


def stacked(*parts: Rows) -> Rows:
    return {name: np.concatenate([rows[name] for rows in parts]) for name in parts[0]}


class Pieces:
    """The rows, cut wherever a chunk of any array ends. `passes` counts the times they are read."""

    def __init__(self, data: Mapping[str, Any], shows_progress: bool) -> None:
        self._arrays = {name: _as_array(name, values) for name, values in data.items()}
        # Optimised one by one, arrays that share a source would each compute it.
        self._blocks = {x: y.to_delayed(False).ravel().tolist() for x, y in self._arrays.items()}
        self.shows_progress, self.passes = shows_progress, 0

    def first_rows(self, most: int) -> Rows:
        """Without a pass."""
        rows = {}
        for name, blocks in self._blocks.items():
            filled = filter(len, (block[:most].compute() for block in blocks))
            if (first := next(filled, None)) is None:
                raise InvalidDataError(f"The data '{name}' have no rows.")
            rows[name] = np.asarray(first)
        return taken(rows, slice(min(map(len, rows.values()))))

    @property
    def rows(self) -> int:
        return int(self._cuts[-1])

    def __len__(self) -> int:
        return len(self._cuts) - 1

    def fold(
        self, purpose: str, task: Callable[[Piece], Any], merge: Callable[[tuple], Any]
    ) -> Any:
        """One pass. Results merge in a fixed order, so no scheduler changes a digit."""
        run = dask.delayed(operator.call)
        task, merge = (dask.delayed(x, traverse=False) for x in (task, merge))  # each is sent once
        results = [run(task, piece) for piece in self._pieces()]
        while len(results := [run(merge, x) for x in batched(results, _FAN_IN, strict=False)]) > 1:
            pass
        return self._computed(purpose, results[0])

    def _pieces(self) -> Iterator[Piece]:
        for first, stop in pairwise(self._cuts.tolist()):
            rows = {}
            for name, edges in self._edges.items():
                number = int(edges.searchsorted(first, "right")) - 1
                offset = int(edges[number])
                rows[name] = self._blocks[name][number][first - offset : stop - offset]
            yield Piece(first, rows)

    @cached_property
    def _cuts(self) -> np.ndarray:
        if len({edges[-1] for edges in self._edges.values()}) > 1:
            counts = listed(f"'{name}' has {x[-1]:,}" for name, x in self._edges.items())
            raise InvalidDataError(f"All of data must have the same number of rows, but {counts}.")
        return np.unique(np.concatenate(list(self._edges.values())))

    @cached_property
    def _edges(self) -> dict[str, np.ndarray]:
        lengths = {name: array.chunks[0] for name, array in self._arrays.items()}
        if unknown := [name for name, x in lengths.items() if np.isnan(x).any()]:
            counts = {name: list(map(dask.delayed(len), self._blocks[name])) for name in unknown}
            lengths |= self._computed("count the rows", dask.delayed(counts))
        return {name: np.cumsum([0, *x]) for name, x in lengths.items()}

    def _computed(self, purpose: str, result: Any) -> Any:
        self.passes += 1
        log.info(f"Pass {self.passes} over the data, to {purpose}")
        if self.shows_progress:
            with ProgressBar():  # which only a local scheduler heeds
                result = result.persist()
            if futures := futures_of(result):
                progress(futures)
        return result.compute()


def _as_array(name: str, values: Any) -> Any:
    """With whole rows in each chunk."""
    if hasattr(values, "dtypes"):  # a frame, whose columns may be of several types
        kinds = values.dtypes.items() if values.ndim > 1 else [(values.name, values.dtype)]
        if words := [str(column) for column, kind in kinds if not is_numeric_dtype(kind)]:
            raise InvalidDataError(
                f"The data '{name}' are not numbers in {quoted(words)}. For a group index, take "
                "the .cat.codes of a categorical whose categories are known."
            )
        values = values.astype("float64")
    array = values.to_dask_array() if hasattr(values, "to_dask_array") else da.asarray(values)
    if not array.ndim:
        raise InvalidDataError(f"The data '{name}' have no rows. Set them with pm.set_data.")
    return array.rechunk(dict.fromkeys(range(1, array.ndim), -1))
