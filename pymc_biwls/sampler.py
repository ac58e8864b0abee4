"""A model made ready to sample."""

import logging
import time
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np
from pymc import Model
from threadpoolctl import ThreadpoolController

from pymc_biwls.engine.curvature import Curvature
from pymc_biwls.engine.mode import Mode
from pymc_biwls.engine.search import find_modes
from pymc_biwls.engine.target import Target
from pymc_biwls.errors import InvalidDataError, NoFiniteStart, quoted, refusing
from pymc_biwls.recognize.data_watch import DataWatch
from pymc_biwls.recognize.reader import recognize
from pymc_biwls.verify import Reference, verify

log = logging.getLogger("pymc").getChild("biwls")

Proposal = Literal["auto", "gamerman"]
PointType = Mapping[str, np.ndarray]


class Options(NamedTuple):
    names: Collection[str] | None = None
    proposal: Proposal = "auto"
    target_accept: float | None = None
    spare_start: PointType | None = None
    """Stands in for the model's initial point if the density is not finite near that."""

    def checked(self) -> "Options":
        if self.proposal not in ("auto", "gamerman"):
            raise ValueError(f"proposal must be 'auto' or 'gamerman', not {self.proposal!r}.")
        if self.target_accept is not None and not 0 < self.target_accept < 1:
            raise ValueError(f"target_accept must lie between 0 and 1, not {self.target_accept}.")
        return self


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def one_blas_thread() -> Any:
    """Chains already fill the cores, and BLAS's rounding would vary with its thread count."""
    return _thread_pools().limit(limits=1, user_api="blas")


class Sampler:
    """Reads the model, compiles what is missing, finds the modes and checks the target.

    It holds no compiled code, so it pickles: a worker never reads the model again, which it could
    not do for a `CustomDist`.
    """

    def __init__(self, model: Model, options: Options) -> None:
        self.options = options.checked()
        try:
            self._prepare(model, None)
        except InvalidDataError:
            if options.spare_start is None:
                raise
            self._prepare(model, options.spare_start)

    def _prepare(self, model: Model, start: PointType | None) -> None:
        names, with_effects = self.options.names, self.options.proposal == "auto"
        self.recognition = recognize(model, names, with_effects, start)
        self.structure, self.coordinates = self.recognition.structure, self.recognition.coordinates
        graph = self.recognition.graph
        self.value_variables = [graph.value_variables[name] for name in self.structure.blocks]
        self.initial_point, self.data = graph.initial_point, DataWatch(graph)

        with refusing(f"prepare the log density of {quoted(self.structure.blocks)}"):
            target = Target(self.structure, self.coordinates.given_values(self.initial_point))
            with one_blas_thread():
                began = time.perf_counter()
                self.modes = self.search(target, self.initial_point)
                self.search_seconds = time.perf_counter() - began
                verify(self.recognition, target, self.modes, self._starts(self.initial_point))

    @property
    def mode(self) -> Mode:
        """The one that holds the most mass."""
        return self.modes[0]

    def search(self, target: Target, point: PointType) -> list[Mode]:
        """The modes of `target`, which is conditioned on the rest of `point`."""
        try:
            return find_modes(target, Curvature(target), self._starts(point))
        except NoFiniteStart:
            raise Reference(self.recognition).fault_at(point) or InvalidDataError(
                f"The gradient of the log density in {quoted(self.structure.blocks)} is not finite "
                "at the model's initial point or near it. Give those variables another initval."
            ) from None

    def _starts(self, point: PointType) -> list[np.ndarray]:
        start = np.nan_to_num(self.coordinates.from_point(point), posinf=0, neginf=0)
        jitter = np.random.default_rng(0).uniform(-1, 1, len(start))
        return [start, np.zeros_like(start), start + jitter, np.ones_like(start)]
