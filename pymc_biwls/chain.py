"""One chain of a `Posterior`, for either interface."""

from collections.abc import Iterator
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np

from pymc_biwls.density.density import Density
from pymc_biwls.errors import USE_NUTS
from pymc_biwls.explanation import split_line
from pymc_biwls.geometry.curvature import Curvature
from pymc_biwls.geometry.mode import climb, dispersed_start, within_reach
from pymc_biwls.geometry.whitening import Whitened
from pymc_biwls.heartbeat import log
from pymc_biwls.mcmc.batch import Batch
from pymc_biwls.mcmc.closing import with_idle_repeats
from pymc_biwls.mcmc.held import HeldWalk, Scheme
from pymc_biwls.mcmc.hopping import HoppingWalk
from pymc_biwls.mcmc.textbook import TextbookWalk
from pymc_biwls.mcmc.warmup import Adaptation, WarmUp, is_brisk
from pymc_biwls.native.routine import Halt
from pymc_biwls.posterior import PointType, Posterior, Proposal

_BATCH_WORK = 2e8  # about a twentieth of a second, so that progress stays prompt
_BATCH_NUMBERS = 2**18
_STUCK_BELOW = 0.05
_BURN_IN = 25  # draws, in which an easy posterior forgets a chain's start many times over


class Chain:
    """From a start through the warm-up to the draws, with a walk for each mode.

    `trouble` is what to tell the user if the last warm-up ended without a fit.
    """

    def __init__(
        self,
        posterior: Posterior,
        point: PointType,
        rng: np.random.Generator,
        helpers: Executor | None = None,
        halt: Halt | None = None,
    ) -> None:
        self._posterior, self._rng = posterior, rng
        self.given = posterior.coordinates.given_values(point)
        self.trouble: str | None = None
        self._density = Density(posterior.layout, self.given, helpers, halt)
        self._curvature = Curvature(self._density)
        modes = posterior.modes_from(self._curvature, point)
        self._is_at_home = len(modes) == 1 and modes[0] is posterior.modes[0]
        if posterior.split and self._is_at_home:
            self._density = Density(posterior.split, self.given, helpers, halt)
            self._curvature = Curvature(self._density)
        kind = TextbookWalk if posterior.options.proposal == "gamerman" else HeldWalk
        walks = [kind(Whitened(self._density, x.metric), x.coordinates, self._rng) for x in modes]
        self._modes, self._walks = modes, walks
        self.walk = walks[0] if len(walks) == 1 else HoppingWalk(walks, self._rng)

    def disperse(self) -> None:
        """Go to a point of this chain's own, near the mode."""
        for walk, mode in zip(self._walks, self._modes, strict=True):
            walk.move_to(dispersed_start(walk.whitened, mode, self._rng))

    def move_to(self, point: PointType) -> float:
        """Continue from `point`, which another step may have changed; returns its log density."""
        self.given = self._posterior.coordinates.given_values(point)
        self._density.leaves.give(self.given)
        return self.walk.move_to(self._posterior.coordinates.from_point(point))

    def approach(self) -> None:
        """If the chain stands too far out to move, bring it to the edge of the posterior's bulk."""
        present = self.walk.present if isinstance(self.walk, HoppingWalk) else 0
        if isinstance(walk := self._walks[present], HeldWalk):
            mode = climb(self._curvature, walk.coordinates) if self.given else self._modes[present]
            self.walk.move_to(within_reach(walk.whitened, mode, walk.coordinates))

    def warm_up(self, tune: int = 0, idle: float = 0) -> Iterator[Batch]:
        """Adapt for as long as it takes, and yield the first `tune` of the draws that it makes.

        `idle` is the work that each later draw may take while it would only wait to be recorded.
        """
        for batch in self._adapt(tune):
            if tune > 0:
                yield batch.part(slice(tune))
            tune -= batch.draws
        if isinstance(walk := self.walk, HeldWalk):
            walk.scheme = with_idle_repeats(self._density.layout, walk.scheme, idle)

    def _adapt(self, tune: int) -> Iterator[Batch]:
        self.trouble = None
        hopping = self.walk if isinstance(self.walk, HoppingWalk) else None
        warm_up = WarmUp(self._curvature, self._posterior.options.target_accept, tune)
        for number, walk in enumerate(x for x in self._walks if isinstance(x, HeldWalk)):
            advance = partial(hopping.advance_within, number) if hopping else walk.advance
            if hopping and number != hopping.present:
                walk.move_to(self._modes[number].coordinates)
            common = self._is_at_home and common_warm_up(self._posterior, self._rng, tune)
            state = common or warm_up.begin(walk.whitened.metric)
            walk.use(state.metric, state.scheme)
            if common:
                yield advance(_BURN_IN)
            while state.wanted:
                yield (batch := advance(state.wanted))
                state = warm_up.update(state, batch)
                walk.use(state.metric, state.scheme)
            if guide := state.scheme.guide:
                log.info(f"BIWLSMetropolis: {split_line(guide.density.layout, guide.stride)}")
            if state.laggard is not None:
                self.trouble = (
                    "The warm-up of a BIWLSMetropolis chain ended without a fit: "
                    f"{self._density.structure.label(state.laggard)} still hardly moves from one "
                    f"draw to the next. Check its R-hat and ESS, and if they are poor: {USE_NUTS}"
                )
        if hopping:  # the territories have moved with the metrics
            hopping.move_to(hopping.coordinates)

    def draw(self, wanted: int) -> Batch:
        """Up to `wanted` draws: as many as take a moment."""
        fitting = _BATCH_WORK / self.walk.work, _BATCH_NUMBERS / self._density.structure.size
        return self.walk.advance(max(1, int(min(wanted, *fitting))))


def common_warm_up(posterior: Posterior, rng: np.random.Generator, tune: int) -> Adaptation | None:
    """As much of a warm-up as is quick and easy, run once for all the chains of one seed.

    Much of its time goes to Python, which chains could only take turns at.
    """
    layout = posterior.split or posterior.layout
    is_plain = len(posterior.modes) == 1 and not posterior.coordinates.given
    if not (is_plain and posterior.options.proposal == "auto" and is_brisk(Scheme(), layout)):
        return None
    root: Any = rng.bit_generator.seed_seq
    seed = np.random.SeedSequence(root.entropy).generate_state(4).tolist()
    if (state := posterior.warm_ups.get(key := (*seed, tune))) is None:
        (mode,), rng = posterior.modes, np.random.default_rng(seed)
        whitened = Whitened(density := Density(layout, {}), mode.metric)
        walk = HeldWalk(whitened, dispersed_start(whitened, mode, rng), rng)
        warm_up = WarmUp(Curvature(density), posterior.options.target_accept, tune)
        state = warm_up.begin(mode.metric)
        while state.wanted and is_brisk(state.scheme, layout):
            walk.use(state.metric, state.scheme)
            if (later := warm_up.update(state, walk.advance(state.wanted))).scheme.guide:
                break  # a guide is one thread's own
            state = later
        posterior.warm_ups.clear()
        posterior.warm_ups[key] = state
    return state


def stuck_message(accepted: float, draws: int, proposal: Proposal) -> str | None:
    """What to tell the user about a chain that hardly moved, if this one did so."""
    if draws < 20 or accepted >= _STUCK_BELOW * draws:
        return None
    advice = "Use proposal='auto'." if proposal == "gamerman" else USE_NUTS
    return (
        f"A BIWLSMetropolis chain hardly moved: it accepted {accepted / draws:.1%} of its "
        f"proposals, so its draws do not represent the posterior. {advice}"
    )
