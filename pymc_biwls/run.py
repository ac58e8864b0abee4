"""One chain of a `Sampler`, for either interface."""

import pickle
from collections.abc import Iterator
from concurrent.futures import Executor
from functools import partial

import numpy as np

from pymc_biwls.engine.batch import Batch
from pymc_biwls.engine.chain import Chain
from pymc_biwls.engine.curvature import Curvature
from pymc_biwls.engine.mode import Mode, find_mode
from pymc_biwls.engine.target import Target
from pymc_biwls.engine.textbook import TextbookChain
from pymc_biwls.engine.warmup import WarmUp, dispersed_start
from pymc_biwls.sampler import PointType, Proposal, Sampler

_BATCH_WORK = 2e8  # about a twentieth of a second, so that progress and Ctrl-C stay prompt
_BATCH_NUMBERS = 2**18
_STUCK_BELOW = 0.05
_NEGLIGIBLE = 7.0  # a mode with this much less log evidence holds a thousandth of the mass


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
        try:
            own = search([jittered])
        except (ValueError, FloatingPointError):  # the search lost its way, far from any mass
            return shared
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
