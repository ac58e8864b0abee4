"""Proposals that take a few slow coordinates straight to where the warm-up has been.

A path crosses a valley, or enters a long tail, only by chance. A leap does so in one pass.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from pymc_biwls.mcmc.batch import largest_noise, mobility

_MOST_PLACES = 3  # in more, so few draws would leave most of the posterior uncovered
_CENTRES = 96
_SLOW = 0.3  # a correlation from draw to draw, which halves the ESS
_WIDTH = 0.35  # sds: Silverman's rule for a few dozen effective draws, less for heavy tails


class Leaps(NamedTuple):
    """An even mixture of Student t densities, of two degrees of freedom, for some places in u."""

    places: np.ndarray = np.zeros(0, dtype=int)
    centres: np.ndarray = np.zeros((1, 0))
    widths: np.ndarray = np.zeros(0)

    def refitted(self, u: np.ndarray) -> Leaps:
        """From consecutive draws of the head's u. A place stays, as leaps make it look quick."""
        slowness = 1 - mobility(u) - largest_noise(u) + np.isin(range(u.shape[1]), self.places)
        places = np.argsort(-slowness)[:_MOST_PLACES]
        u = u[:, places := places[slowness[places] > _SLOW]]
        return Leaps(places, u[:: -(-len(u) // _CENTRES)].copy(), _WIDTH * u.std(axis=0))

    def offers(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Two for each of some transitions: the places' values, then a log uniform to accept by."""
        uniforms = 1 - rng.random((count, 2, len(self.places) + 3))
        noise = ndtri(uniforms[..., 3:]) / np.sqrt(-np.log(uniforms[..., 2:3]))
        centres = self.centres[((1 - uniforms[..., 1]) * len(self.centres)).astype(int)]
        return np.dstack([centres + self.widths * noise, np.log(uniforms[..., 0])])
