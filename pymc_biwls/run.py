"""One chain of a `Sampler`, for either interface."""

from collections.abc import Iterator
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np

from pymc_biwls.engine.batch import Batch
from pymc_biwls.engine.chain import Chain
from pymc_biwls.engine.curvature import Curvature
from pymc_biwls.engine.hopping import HoppingChain
from pymc_biwls.engine.mode import Mode, climb, dispersed_start, within_reach
from pymc_biwls.engine.search import with_start
from pymc_biwls.engine.target import Target
from pymc_biwls.engine.textbook import TextbookChain
from pymc_biwls.engine.warmup import WarmUp
from pymc_biwls.errors import USE_NUTS
from pymc_biwls.native.routine import Halt
from pymc_biwls.sampler import PointType, Proposal, Sampler

_BATCH_WORK = 2e8  # about a twentieth of a second, so that progress stays prompt
_BATCH_NUMBERS = 2**18
_STUCK_BELOW = 0.05


class Run:
    """One chain, from its start through its warm-up to its draws.

    Attributes
    ----------
    trouble
        What to tell the user if the last warm-up ended without a fit.
    """

    def __init__(
        self,
        sampler: Sampler,
        point: PointType,
        rng: np.random.Generator,
        helpers: Executor | None = None,
        halt: Halt | None = None,
    ) -> None:
        self._sampler, self._rng = sampler, rng
        self.given = sampler.coordinates.given_values(point)
        self.trouble: str | None = None
        target = Target(sampler.structure, self.given, helpers, halt)
        self._settle_at(self._modes_from(target, point), target)

    def _modes_from(self, target: Target, point: PointType) -> list[Mode]:
        """The sampler's, unless `point` has other given values, or `initvals` that lead further."""
        sampler = self._sampler
        moved = {name for name, x in sampler.initial_point.items() if np.any(point[name] != x)}
        if any(value.name in moved for value in sampler.coordinates.given.values()):
            return sampler.search(target, point)
        if not moved:
            return sampler.modes
        start = sampler.coordinates.from_point(point)
        return with_start(target, Curvature(target), sampler.modes, start)

    def _settle_at(self, modes: list[Mode], target: Target) -> None:
        self._modes = modes
        self._chains: list[Chain | TextbookChain] = []
        for mode in modes:
            own = target.with_structure(target.structure) if self._chains else target
            own.use(mode.metric)
            if self._sampler.options.proposal == "gamerman":
                self._chains.append(TextbookChain(own, Curvature(own), mode, self._rng))
            else:
                self._chains.append(Chain(own, self._rng))
                self._chains[-1].move_to(mode.coordinates)
        self.chain = self._chains[0] if len(modes) == 1 else HoppingChain(self._chains, self._rng)

    def disperse(self) -> None:
        """Go to a point of this chain's own, near the mode."""
        for chain, mode in zip(self._chains, self._modes, strict=True):
            chain.move_to(dispersed_start(chain.target, mode, self._rng))

    def move_to(self, point: PointType) -> float:
        """Continue from `point`, which another step may have changed; returns its log density."""
        self.given = self._sampler.coordinates.given_values(point)
        for chain in self._chains:
            chain.target.give(self.given)
        return self.chain.move_to(self._sampler.coordinates.from_point(point))

    def approach(self) -> None:
        """If the chain stands too far out to move, bring it to the edge of the posterior's bulk."""
        present = self.chain.present if isinstance(self.chain, HoppingChain) else 0
        chain, mode = self._chains[present], self._modes[present]
        if isinstance(chain, Chain):
            target, here = chain.target, chain.coordinates.copy()
            if self.given:
                metric, mode = target.metric, climb(target, Curvature(target), here)
                target.use(metric)
            self.chain.move_to(within_reach(target, mode, here))

    @property
    def memory(self) -> Any:
        """All that the next draw depends on."""
        return self._modes, self.given, self.chain.memory

    @memory.setter
    def memory(self, memory: Any) -> None:
        modes, self.given, own = memory
        target = self._chains[0].target
        target.give(self.given)
        self._settle_at(modes, target)
        self.chain.memory = own

    def warm_up(self, tune: int = 0) -> Iterator[Batch]:
        """Adapt for as long as it takes, and yield the first `tune` of the draws that it makes."""
        left, self.trouble = tune, None
        for batch in self._adapt(tune):
            if left > 0:
                yield batch.part(slice(left))
            left -= batch.draws

    def _adapt(self, tune: int) -> Iterator[Batch]:
        for number, (chain, mode) in enumerate(zip(self._chains, self._modes, strict=True)):
            if not isinstance(chain, Chain):
                continue
            advance = chain.advance
            if isinstance(self.chain, HoppingChain):
                advance = partial(self.chain.advance_within, number)  # type: ignore[assignment]
                if number != self.chain.present:
                    chain.move_to(mode.coordinates)
            warm_up = WarmUp(chain, advance, self._sampler.options.target_accept, tune)
            yield from warm_up
            if warm_up.laggard is not None:
                self.trouble = (
                    "The warm-up of a BIWLSMetropolis chain ended without a fit: "
                    f"{self._sampler.structure.label(warm_up.laggard)} still hardly moves from one "
                    f"draw to the next. Check its R-hat and ESS, and if they are poor: {USE_NUTS}"
                )
        if isinstance(self.chain, HoppingChain):  # the territories have moved with the metrics
            self.chain.move_to(self.chain.coordinates.copy())

    def draw(self, wanted: int) -> Batch:
        """Up to `wanted` draws: as many as take a moment."""
        fitting = _BATCH_WORK / self.chain.work, _BATCH_NUMBERS / self._sampler.structure.size
        return self.chain.advance(max(1, int(min(wanted, *fitting))))


def stuck_message(accepted: float, draws: int, proposal: Proposal) -> str | None:
    """What to tell the user about a chain that hardly moved, if this one did so."""
    if draws < 20 or accepted >= _STUCK_BELOW * draws:
        return None
    advice = "Use proposal='auto'." if proposal == "gamerman" else USE_NUTS
    return (
        f"A BIWLSMetropolis chain hardly moved: it accepted {accepted / draws:.1%} of its "
        f"proposals, so its draws do not represent the posterior. {advice}"
    )
