"""One walk over several modes, each with its own metric.

Every point belongs to one mode: the one under whose metric it is likeliest. A draw is a transition
that stays within the present mode's territory, then a jump that keeps the whitened point u and
changes the mode. Both leave the posterior as it is, whatever the metrics are, so the modes get
their exact weights.
"""

from collections.abc import Sequence

import numpy as np

from pymc_biwls.mcmc.batch import STATISTICS, Batch, joined
from pymc_biwls.mcmc.held import HeldWalk
from pymc_biwls.mcmc.textbook import TextbookWalk

_TAIL_DEGREES = 4.0  # territories come from Student t densities, so each mode keeps its own tails
_PYTHON_WORK = 3e5  # what a mode adds to a draw outside compiled code
_ENERGY = list(STATISTICS).index("energy")


class HoppingWalk:
    def __init__(self, walks: Sequence[HeldWalk | TextbookWalk], rng: np.random.Generator) -> None:
        self.walks, self.present = walks, 0
        (self._rng,) = rng.spawn(1)

    @property
    def coordinates(self) -> np.ndarray:
        return self.walks[self.present].coordinates

    @property
    def work(self) -> float:
        return max(walk.work for walk in self.walks) + _PYTHON_WORK * len(self.walks)

    def home(self, coordinates: np.ndarray) -> int:
        """The mode to whose territory a point belongs."""
        scores = []
        for walk in self.walks:
            u, log_jacobian = walk.whitened.whitening.whiten(coordinates)
            fall = 0.5 * (_TAIL_DEGREES + len(u)) * np.log1p(u @ u / _TAIL_DEGREES)
            scores.append(np.fmax(-log_jacobian - fall, -np.inf))
        return int(np.argmax(scores))

    def move_to(self, coordinates: np.ndarray) -> float:
        self.present = self.home(coordinates)
        return self.walks[self.present].move_to(coordinates)

    def advance_within(self, mode: int, draws: int) -> Batch:
        """Draws of one mode's walk, which rejects any that leaves its territory."""
        walk, batches = self.walks[mode], []
        for _ in range(draws):
            before = walk.coordinates
            batches.append(batch := walk.advance(1))
            if self.home(walk.coordinates) != mode:
                walk.move_to(before)
                batch.coordinates[0] = before
                if isinstance(walk, HeldWalk):
                    batch.head_gradients[0] = walk.state.gradient[: batch.head_gradients.shape[1]]
        return joined(batches)

    def advance(self, draws: int) -> Batch:
        batches = []
        for _ in range(draws):
            batches.append(batch := self.advance_within(self.present, 1))
            own = self.walks[self.present].whitened
            batch.statistics[0, _ENERGY] -= own.metric.root.log_determinant
            self._jump(own.whitening.whiten(self.coordinates)[0])
            batch.coordinates[0] = self.coordinates
        return joined(batches)

    def _jump(self, u: np.ndarray) -> None:
        """Draw the mode given u, in proportion to the density of u under each."""
        images = [walk.whitened.at(u) for walk in self.walks]
        volumes = np.array([walk.whitened.metric.root.log_determinant for walk in self.walks])
        heights = volumes + [image.height for image in images]
        chosen = int(np.argmax(heights + self._rng.gumbel(size=len(heights))))
        if chosen != self.present and self.home(images[chosen].coordinates) == chosen:
            self.present = chosen
            self.walks[chosen].move_to(images[chosen].coordinates)
