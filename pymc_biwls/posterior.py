"""A model made ready to sample."""

import os
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np
import pytensor
from pymc import Model
from threadpoolctl import ThreadpoolController

from pymc_biwls.check import Reference, check
from pymc_biwls.density.density import Density
from pymc_biwls.density.layout import lay_out
from pymc_biwls.errors import InvalidDataError, NoFiniteStart, quoted, refusing
from pymc_biwls.explanation import split_line, summary_line
from pymc_biwls.geometry.bounded_rows import with_bounded_rows
from pymc_biwls.geometry.curvature import Curvature
from pymc_biwls.geometry.mode import Mode
from pymc_biwls.geometry.rates import with_rates
from pymc_biwls.geometry.search import find_modes, with_start
from pymc_biwls.geometry.skew import with_warp
from pymc_biwls.heartbeat import heartbeat
from pymc_biwls.matrices import finite
from pymc_biwls.recognize.data_watch import DataWatch
from pymc_biwls.recognize.memory import memory_of
from pymc_biwls.recognize.reader import Recognition, recognize

Proposal = Literal["auto", "gamerman"]
PointType = Mapping[str, np.ndarray]


class Options(NamedTuple):
    names: Collection[str] | None = None
    proposal: Proposal = "auto"
    target_accept: float | None = None
    spare_start: PointType | None = None
    """Stands in for the model's initial point if the density is not finite near that."""


_thread_pools = cache(ThreadpoolController)  # which takes milliseconds to find them


def one_blas_thread() -> Any:
    """Chains already fill the cores, and BLAS's rounding would vary with its thread count."""
    return _thread_pools().limit(limits=1, user_api="blas")


class Posterior:
    """Reads the model, compiles what is missing, finds the modes and checks the density.

    It holds no compiled code, so it pickles: a worker never reads the model again, which it could
    not do for a `CustomDist`.
    """

    unrecorded: frozenset[str] = frozenset()
    """The names of the data and Deterministics that have too many rows for a result."""

    def __init__(self, model: Model, options: Options) -> None:
        self.options, proposal, accept = options, options.proposal, options.target_accept
        if proposal not in ("auto", "gamerman"):
            raise ValueError(f"proposal must be 'auto' or 'gamerman', not {proposal!r}.")
        if accept is not None and not 0 < accept < 1:
            raise ValueError(f"target_accept must lie between 0 and 1, not {accept}.")
        with heartbeat("reading the model") as begin:
            try:
                self._prepare(model, None, begin)
            except InvalidDataError:
                if options.spare_start is None:
                    raise
                self._prepare(model, options.spare_start, begin)

    @pytensor.config.change_flags(traceback__limit=0)  # a stack for each new variable is slow
    def _prepare(self, model: Model, start: PointType | None, begin: Callable[[str], None]) -> None:
        names, with_effects = self.options.names, self.options.proposal == "auto"
        with one_blas_thread():
            recognition = recognize(model, names, with_effects, start, memory=memory_of(model))
        self._adopt(recognition)
        point = self.initial_point
        with refusing(f"prepare the log density of {quoted(self.coordinates.blocks)}"):
            self.layout = lay_out(recognition.regression, with_effects)
            with one_blas_thread(), ThreadPoolExecutor(os.cpu_count()) as helpers:
                density = Density(self.layout, self.coordinates.given_values(point), helpers)
                begin("searching for the modes")
                began = time.perf_counter()
                self.modes = self._search(curvature := Curvature(density), point)
                self.search_seconds = time.perf_counter() - began
                begin("checking its log density against the model's")
                check(self.graph, self.coordinates, density, self.modes, self._starts(point))
                begin("fitting its proposal around the modes")
                began = time.perf_counter()
                self._split_tall_data(density)
                if with_effects and not self.coordinates.given:
                    self.modes = [with_warp(density, with_rates(curvature, x)) for x in self.modes]
                self.search_seconds += time.perf_counter() - began

    def _adopt(self, recognition: Recognition) -> None:
        self.graph, self.coordinates = recognition.graph, recognition.coordinates
        self.summary, self.data = summary_line(recognition), DataWatch(self.graph)
        self.initial_point = self.graph.initial_point
        self.warm_ups: dict[tuple, Any] = {}
        """The last `common_warm_up`, by its seed and length."""

    def _split_tall_data(self, density: Density) -> None:
        """Set `split`, the layout for chains near the one mode, and store what they read often."""
        parts, mode = self.layout.parts, self.modes[0]
        if self.layout.is_tall and len(self.modes) == 1 and not self.coordinates.given:
            parts = with_bounded_rows(density, mode.coordinates)
        parts = [part.stored() for part in parts]
        wholes = [x if y.light else y for x, y in zip(self.layout.parts, parts, strict=True)]
        self.layout, split = (self.layout._replace(parts=x) for x in (wholes, parts))
        self.split = split if split.test_work else None
        self.summary += f"; {split_line(split)}" if self.split else ""

    @property
    def attrs(self) -> dict[str, Any]:
        """For the result."""
        return {}

    def for_chain(self, number: int) -> Posterior:
        return self

    def modes_from(self, curvature: Curvature, point: PointType) -> list[Mode]:
        """`modes`, unless `point` has other given values, or `initvals` that lead further."""
        moved = {name for name, x in self.initial_point.items() if np.any(point[name] != x)}
        if any(value.name in moved for value in self.coordinates.given.values()):
            return self._search(curvature, point)
        if moved:
            return with_start(curvature, self.modes, self.coordinates.from_point(point))
        return self.modes

    def _search(self, curvature: Curvature, point: PointType) -> list[Mode]:
        try:
            return find_modes(curvature, self._starts(point))
        except NoFiniteStart:
            raise Reference(self.graph).fault_at(point) or InvalidDataError(
                f"The gradient of the log density in {quoted(self.coordinates.blocks)} is not "
                "finite at the model's initial point or near it. Give them another initval."
            ) from None

    def _starts(self, point: PointType) -> list[np.ndarray]:
        start = finite(self.coordinates.from_point(point))
        jitter = np.random.default_rng(0).uniform(-1, 1, len(start))
        return [start, np.zeros_like(start), start + jitter, np.ones_like(start)]
