"""Light rows for one chain, fetched ahead.

Which row is drawn never depends on the chain's state. Only how many are does.
"""

import numpy as np

from pymc_biwls.chunked.passes import Passes, Request, Summary
from pymc_biwls.density.columns import BLOCK
from pymc_biwls.density.design import Design
from pymc_biwls.errors import InvalidDataError

SPARE_ROWS = 2 * BLOCK
"""Beyond those that a chain expects to draw, as it takes up to a block at a time."""


def shuffled(summary: Summary, rng: np.random.Generator) -> np.ndarray:
    """The numbers of fetched rows that are independent, each with a chance like its bound."""
    return rng.permutation(np.repeat(np.arange(len(summary.times)), summary.times))


class Queue:
    """`request` is for a pass that would serve this chain alone, should `order` run out."""

    def __init__(
        self,
        passes: Passes,
        number: int,
        request: Request,
        summary: Summary,
        order: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self._passes, self._number, self._request, self._rng = passes, number, request, rng
        self._summary, self._order, self.rows = summary, order, passes.pieces.rows

    def log_density(self, multipliers: np.ndarray) -> float:
        return self._passes.log_density(self._number, multipliers)

    def drawn(self, count: int) -> tuple[Design, np.ndarray]:
        while len(self._order) < count:
            self._refill()
        rows, self._order = np.split(self._order, [count])
        return self._summary.fetched.part(rows), self._summary.bounds[rows]

    def _refill(self) -> None:
        total = self._summary.total_bound
        requests = {
            self._number: self._request._replace(rate=self._request.rate + SPARE_ROWS / total)
        }
        self._summary = self._passes.summaries("fetch more rows", requests, self._rng)[self._number]
        if not np.isclose(self._summary.total_bound, total, rtol=1e-9, atol=0):
            raise InvalidDataError(
                f"The data of '{self._request.name}' changed from one pass to the next. Give any "
                "random chunks a seed, and leave their files alone during a fit."
            )
        self._order = shuffled(self._summary, self._rng)
