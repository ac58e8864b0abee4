"""A model made ready to sample."""

import logging
import time
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np
from pymc import Model
from pytensor.gradient import NullTypeGradError
from threadpoolctl import ThreadpoolController

from pymc_biwls.engine.curvature import Curvature
from pymc_biwls.engine.mode import find_mode
from pymc_biwls.engine.target import Target
from pymc_biwls.errors import UnsupportedModelError
from pymc_biwls.native.internals import stored_value
from pymc_biwls.recognize.graphs import shared_in
from pymc_biwls.recognize.reader import recognize
from pymc_biwls.verify import verify

log = logging.getLogger("pymc").getChild("biwls")

Proposal = Literal["auto", "gamerman"]
PointType = Mapping[str, np.ndarray]


class Options(NamedTuple):
    names: Collection[str] | None = None
    proposal: Proposal = "auto"
    target_accept: float | None = None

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
    """Reads the model, compiles what is missing, checks the target and finds the mode."""

    def __init__(self, model: Model, options: Options) -> None:
        self.options = options.checked()
        self.recognition = recognize(model, options.names, options.proposal == "auto")
        self.structure, self.coordinates = self.recognition.structure, self.recognition.coordinates
        graph = self.recognition.graph
        self.value_variables = [graph.value_variables[name] for name in self.structure.blocks]
        self._data = [(shared, stored_value(shared)) for shared in shared_in(model)]
        self.initial_point = graph.initial_point

        given = self.coordinates.given_values(self.initial_point)
        try:
            target = Target(self.structure, given)
        except (NotImplementedError, NullTypeGradError) as error:
            raise UnsupportedModelError(
                f"PyTensor cannot differentiate the log density of {list(self.structure.blocks)}: "
                f"{error} Pass vars= without the variable at fault."
            ) from error
        starts = self.starts_near(self.initial_point, np.random.default_rng(0))
        with one_blas_thread():
            is_verified = verify(self.recognition, target, starts, given)
            began = time.perf_counter()
            self.mode = find_mode(target, Curvature(target), starts)
            self.search_seconds = time.perf_counter() - began
            if not is_verified:
                verify(self.recognition, target, [self.mode.coordinates], given)

    def starts_near(self, point: PointType, rng: np.random.Generator) -> list[np.ndarray]:
        start = np.nan_to_num(self.coordinates.from_point(point), posinf=0, neginf=0)
        return [
            start,
            np.zeros_like(start),
            start + rng.uniform(-1, 1, len(start)),
            np.ones_like(start),
        ]

    def is_stale(self) -> bool:
        """Whether `pm.set_data` has changed the model since it was read."""
        return any(stored_value(shared) is not value for shared, value in self._data)
