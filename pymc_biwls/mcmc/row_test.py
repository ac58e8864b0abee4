"""What the light rows' remainders add to the Hastings ratio, by a Poisson sample of them.

Where the state or the proposal lies beyond the bounds' reach, a full pass gives it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymc_biwls.density import stages
from pymc_biwls.density.density import Density
from pymc_biwls.density.design import Design
from pymc_biwls.density.layout import Part
from pymc_biwls.errors import USE_NUTS
from pymc_biwls.mcmc import kernel
from pymc_biwls.mcmc.row_sample import bind_sample
from pymc_biwls.native.routine import (
    ORDER,
    VALUE,
    Callback,
    Routine,
    call,
    copy,
    in_order,
    loop,
    source_digest,
)
from pymc_biwls.native.scalar_code import jit_formula

# What a chain asks of a test, about the point at which its density was last evaluated
BEGIN, JUDGE, ACCEPT = range(3)


class Trial(NamedTuple):
    """Of the chain's state and then the proposal."""

    multipliers: np.ndarray
    remainders: np.ndarray
    """Summed over the light rows; NaN until a full pass has been needed."""
    sampled: np.ndarray
    """The log ratio from a sample, or NaN; and whether a bound has failed."""


class FullPass(NamedTuple):
    handle: np.ndarray
    multipliers: np.ndarray
    heights: np.ndarray
    """Of all the rows, and of the heavy ones with the quadratic."""


class RowTest:
    """At `JUDGE`, `routine` adds its term to `log_ratio`."""

    def __init__(self, density: Density, rng: np.random.Generator) -> None:
        self._density, self._rng, self.log_ratio = density, rng, np.zeros(1)
        self._trials: list[tuple[str, Trial]] = []
        parts = zip(density.layout.parts, density.layout.spans, strict=True)
        self.routine = in_order([self._bind(*x) for x in parts if x[0].light])

    def __reduce__(self) -> tuple:
        return RowTest, (self._density, self._rng)

    def check(self) -> None:
        for name, trial in self._trials:
            if trial.sampled[1]:
                raise FloatingPointError(
                    f"A proven bound failed in a row of '{name}', so the draws would not be exact. "
                    f"Were its data changed during sampling? If not, please report it. {USE_NUTS}"
                )

    def _bind(self, part: Part, span: slice) -> Routine:
        assert part.light is not None
        whole, columns, density = part.light.whole, part.design.columns, self._density
        trial = Trial(np.zeros((2, columns)), np.zeros(2), np.array([np.nan, 0]))
        self._trials.append((part.name, trial))
        probe, scores, heights = *np.zeros((2, columns)), np.zeros(2)
        passes = density.bind_rows(part, probe, heights[1:], scores)[0]
        if isinstance(whole, Design):
            every_row = part._replace(design=whole, light=None)
            passes += density.bind_rows(every_row, probe, heights, scores)[0]
        else:
            passes += [Callback(lambda _: heights.put(0, whole.log_density(probe)), density.halt)]
        both = in_order(passes)
        sampler = bind_sample(part, self._rng, trial.multipliers, trial.sampled, density.halt)
        full = FullPass(np.array([both.handle]), probe, heights)
        latest = self._density.multipliers[span]
        arguments = ORDER, latest, trial, np.array([sampler.handle]), full, self.log_ratio
        key = source_digest(__file__, kernel.__file__, stages.__file__)
        routine = Routine("row_test", key, _build, arguments)
        routine.parts = both, sampler
        return routine


def _build() -> Callable:
    log_remainder_ratio = jit_formula(kernel.log_remainder_ratio)

    @loop
    def run(
        request: int,
        latest: np.ndarray,
        trial: Trial,
        sampler: np.ndarray,
        full: FullPass,
        log_ratio: np.ndarray,
    ) -> None:
        if request != JUDGE:
            copy(latest, trial.multipliers[0])
            trial.remainders[0] = trial.remainders[1] if request == ACCEPT else math.nan
            return
        copy(latest, trial.multipliers[1])
        trial.remainders[1] = math.nan
        call(sampler[0], VALUE)
        if not math.isnan(trial.sampled[0]):
            log_ratio[0] += trial.sampled[0]
            return
        for side in range(2):
            if math.isnan(trial.remainders[side]):
                copy(trial.multipliers[side], full.multipliers)
                full.heights[0] = full.heights[1] = 0.0
                call(full.handle[0], VALUE)
                trial.remainders[side] = full.heights[0] - full.heights[1]
        log_ratio[0] += log_remainder_ratio(trial.remainders[0], trial.remainders[1])

    return run
