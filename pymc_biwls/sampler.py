"""A model made ready to sample. Both interfaces get their chains from here."""

import logging
import pickle
import time
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Executor
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import numpy as np
from pymc import Model
from pytensor.gradient import NullTypeGradError
from threadpoolctl import ThreadpoolController

from pymc_biwls.engine.batch import Batch
from pymc_biwls.engine.chain import Chain
from pymc_biwls.engine.curvature import Curvature
from pymc_biwls.engine.mode import Mode, find_mode
from pymc_biwls.engine.target import Target
from pymc_biwls.engine.textbook import TextbookChain
from pymc_biwls.engine.warmup import WarmUp, dispersed_start
from pymc_biwls.errors import UnsupportedModelError
from pymc_biwls.native.internals import stored_value
from pymc_biwls.recognize.graphs import shared_in
from pymc_biwls.recognize.reader import recognize
from pymc_biwls.verify import verify

log = logging.getLogger("pymc").getChild("biwls")

Proposal = Literal["auto", "gamerman"]
PointType = Mapping[str, np.ndarray]

_BATCH_WORK = 2e8  # about a twentieth of a second, so that progress and Ctrl-C stay prompt
_BATCH_NUMBERS = 2**18
_STUCK_BELOW = 0.05
_NEGLIGIBLE = 7.0  # a mode with this much less log evidence holds a thousandth of the mass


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
            # Chains may run in forked workers, which would each compile what is first needed there.
            Run(self, self.initial_point, np.random.default_rng(0)).chain.advance(1)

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


class Run:
    """One chain, from its start through its warm-up to its draws."""

    def __init__(
        self,
        sampler: Sampler,
        point: PointType,
        rng: np.random.Generator,
        helpers: Executor | None = None,
    ) -> None:
        self._sampler, self._rng = sampler, rng
        self.given = sampler.coordinates.given_values(point)
        self._target = Target(sampler.structure, self.given, helpers)
        self._curvature = Curvature(self._target)
        self._target.use(sampler.mode.metric)
        self.chain: Chain | TextbookChain
        if sampler.options.proposal == "gamerman":
            self.chain = TextbookChain(self._target, self._curvature, sampler.mode, rng)
        else:
            self.chain = Chain(self._target, rng)
            self.chain.move_to(sampler.mode.coordinates)

    def start(self, point: PointType) -> None:
        """Go to a point of this chain's own, near the mode."""
        sampler, mode = self._sampler, self._sampler.mode
        if self.given or not sampler.structure.is_linear:
            mode = self._own_mode(point)
        self.chain.move_to(dispersed_start(self._target, mode, self._rng))

    def _own_mode(self, point: PointType) -> Mode:
        """Where there may be several modes, chains search from apart so that R-hat shows them."""
        shared, search = self._sampler.mode, partial(find_mode, self._target, self._curvature)
        jittered = self._sampler.starts_near(point, self._rng)[2]
        if self.given:
            shared = search([shared.coordinates, jittered])
        if self._sampler.structure.is_linear or self._target.at(jittered) == -np.inf:
            return shared
        own = search([jittered])
        return own if own.log_evidence > shared.log_evidence - _NEGLIGIBLE else shared

    def move_to(self, point: PointType) -> float:
        """Continue from `point`, which another step may have changed; returns its log density."""
        self.given = self._sampler.coordinates.given_values(point)
        self._target.give(self.given)
        return self.chain.move_to(self._sampler.coordinates.from_point(point))

    def snapshot(self) -> bytes:
        """All that the next draw depends on, but for the point."""
        return pickle.dumps((self._target.metric, self.chain.scheme, self.chain.streams))

    def restore(self, snapshot: bytes) -> None:
        metric, self.chain.scheme, self.chain.streams = pickle.loads(snapshot)
        self._target.use(metric)

    def warm_up(self, at_least: int = 0) -> Iterator[Batch]:
        """Adapt, and yield the draws made on the way: `at_least` of them or more."""
        if isinstance(self.chain, Chain):
            for batch in WarmUp(
                self.chain, self._curvature, self._sampler.options.target_accept, at_least
            ):
                at_least -= batch.draws
                yield batch
        yield from self.draw(max(at_least, 0))

    def planned(self, tune: int, draws: int) -> Iterator[Batch]:
        """Exactly `tune` draws from the warm-up, which may run on unseen, and then `draws` more."""
        for batch in self.warm_up(tune):
            if tune > 0:
                yield batch.part(slice(tune))
            tune -= batch.draws
        yield from self.draw(draws)

    def one_by_one(self) -> Iterator[Batch]:
        while True:
            yield self.chain.advance(1)

    def draw(self, draws: int) -> Iterator[Batch]:
        """The next `draws` draws, in batches that each take a moment at most."""
        fitting = _BATCH_WORK / self.chain.work, _BATCH_NUMBERS / self._sampler.structure.size
        size = max(1, int(min(fitting)))
        for first in range(0, draws, size):
            yield self.chain.advance(min(size, draws - first))


def stuck_message(accepted: float, draws: int, proposal: Proposal) -> str | None:
    """What to tell the user about a chain that hardly moved, if this one did so."""
    if draws < 20 or accepted >= _STUCK_BELOW * draws:
        return None
    advice = "Use proposal='auto'." if proposal == "gamerman" else "Compare with pm.sample()."
    return (
        f"A BIWLSMetropolis chain hardly moved: it accepted {accepted / draws:.1%} of its "
        f"proposals, so its draws do not represent the posterior. {advice}"
    )
