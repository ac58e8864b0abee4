"""One chain over several modes, each with its own metric.

Every point belongs to one mode: the one under whose metric it is likeliest. A draw is a transition
that stays within the present mode's territory, then a jump that keeps the whitened point u and
changes the mode. Both leave the posterior as it is, whatever the metrics are, so the modes get
their exact weights.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pymc_biwls.engine.batch import STATISTICS, Batch, joined
from pymc_biwls.engine.chain import Chain
from pymc_biwls.engine.textbook import TextbookChain

_TAIL_DEGREES = 4.0  # territories come from Student t densities, so each mode keeps its own tails
_PYTHON_WORK = 3e5  # what a mode adds to a draw outside compiled code
_ENERGY = list(STATISTICS).index("energy")


class HoppingChain:
    def __init__(self, chains: Sequence[Chain | TextbookChain], rng: np.random.Generator) -> None:
        self.chains, self.present = chains, 0
        (self._rng,) = rng.spawn(1)

    @property
    def coordinates(self) -> np.ndarray:
        return self.chains[self.present].coordinates

    @property
    def work(self) -> float:
        return max(chain.work for chain in self.chains) + _PYTHON_WORK * len(self.chains)

    @property
    def memory(self) -> Any:
        """All that the next draw depends on."""
        return self.present, self._rng, [chain.memory for chain in self.chains]

    @memory.setter
    def memory(self, memory: Any) -> None:
        self.present, self._rng, memories = memory
        for chain, own in zip(self.chains, memories, strict=True):
            chain.memory = own

    def home(self, coordinates: np.ndarray) -> int:
        """The mode to whose territory a point belongs."""
        scores = []
        for chain in self.chains:
            u, log_jacobian = chain.target.whiten(coordinates)
            fall = 0.5 * (_TAIL_DEGREES + len(u)) * np.log1p(u @ u / _TAIL_DEGREES)
            scores.append(-log_jacobian - fall)
        return int(np.argmax(np.nan_to_num(scores, nan=-np.inf)))

    def move_to(self, coordinates: np.ndarray) -> float:
        self.present = self.home(coordinates)
        return self.chains[self.present].move_to(coordinates)

    def advance_within(self, mode: int, draws: int) -> Batch:
        """Draws of one mode's chain, which rejects any that leaves its territory."""
        chain, batches = self.chains[mode], []
        for _ in range(draws):
            before = chain.coordinates.copy()
            batches.append(batch := chain.advance(1))
            if self.home(chain.coordinates) != mode:
                chain.move_to(before)
                batch.coordinates[0] = before
                if isinstance(chain, Chain):
                    batch.head_gradients[0] = chain.state.gradient[: batch.head_gradients.shape[1]]
        return joined(batches)

    def advance(self, draws: int) -> Batch:
        batches = []
        for _ in range(draws):
            batches.append(batch := self.advance_within(self.present, 1))
            batch.statistics[0, _ENERGY] -= self.chains[self.present].target.metric.log_determinant
            self._jump()
            batch.coordinates[0] = self.coordinates
        return joined(batches)

    def _jump(self) -> None:
        """Draw the mode given u, in proportion to the density of u under each."""
        u, _ = self.chains[self.present].target.whiten(self.coordinates)
        targets = [chain.target for chain in self.chains]
        heights = [target.at_whitened(u) + target.metric.log_determinant for target in targets]
        chosen = int(np.argmax(heights + self._rng.gumbel(size=len(heights))))
        image = targets[chosen].point.coordinates.copy()
        if chosen != self.present and self.home(image) == chosen:
            self.present = chosen
            self.chains[chosen].move_to(image)
