"""A weighted sample of the rows, on which the search starts.

Each column sorts the rows into strata: at a usual value or not. Every stratum gets a quota, so a
rare outcome, dummy or group is there in full.
"""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from pymc_biwls.chunked.pieces import Piece, Pieces, Rows, length, stacked, taken
from pymc_biwls.chunked.reading import Reader
from pymc_biwls.regression import Likelihood

_ROWS = 2**17  # whose mode is within a step or two of that of a billion
_SURPLUS = 2  # times its even share of those that a piece hands in, as pieces may be uneven
_LEAST_QUOTA = 48  # a stratum is then missed with a chance of exp(-48)


class Pilot(NamedTuple):
    rows: Rows
    weights: np.ndarray
    seed: int

    @property
    def piece(self) -> Piece:
        return Piece(0, self.rows)


def draw_pilot(pieces: Pieces, reader: Reader) -> Pilot:
    """In one pass, which also checks every row."""
    task = partial(_from_piece, reader, _ROWS, min(_SURPLUS / len(pieces), 1))
    return pieces.fold("check them and draw a sample", task, partial(_merged, reader, _ROWS))


def witnesses(pilot: Pilot, reader: Reader) -> Piece:
    """A few rows of every stratum."""
    return _thinned(reader, pilot._replace(weights=np.ones(len(pilot.weights))), 0).piece


def _from_piece(reader: Reader, size: int, share: float, piece: Piece) -> Pilot:
    everything = Pilot(piece.rows, np.ones(length(piece.rows)), piece.first_row)
    return _thinned(reader, everything, share * size, size, piece.first_row)


def _merged(reader: Reader, size: int, pilots: tuple[Pilot, ...]) -> Pilot:
    rows, weights, seeds = zip(*pilots, strict=True)
    return _thinned(reader, Pilot(stacked(*rows), np.concatenate(weights), seeds[0]), size, size)


def _thinned(
    reader: Reader, pilot: Pilot, size: float, quotas: float = 0, first_row: int = 0
) -> Pilot:
    """About `size` rows, and `quotas` more that the strata share."""
    weights = np.append(pilot.weights, np.zeros(length(reader.anchors)))
    chances = np.full(len(weights), size / weights.sum())
    for likelihood in reader.likelihoods(Piece(first_row, pilot.rows)).values():
        assert likelihood.origins is not None
        strata = sum(2 * len(x.dense) + x.sparse.shape[1] for x in likelihood.predictors)
        rarity = _rarity(likelihood, weights[likelihood.origins])
        np.maximum.at(chances, likelihood.origins, max(quotas / strata, _LEAST_QUOTA) * rarity)
    rng = np.random.default_rng(pilot.seed)
    kept = np.flatnonzero(rng.random(len(weights)) < chances * weights)
    weights = np.maximum(weights[kept], 1 / chances[kept])
    return Pilot(taken(pilot.rows, kept), weights, int(rng.integers(2**63)))


def _rarity(likelihood: Likelihood, weights: np.ndarray) -> np.ndarray:
    """For each row, one over the total weight of its smallest stratum, if that is under half."""
    total = weights.sum()
    least = np.full(len(weights), total)
    dense: Iterable = (x for predictor in likelihood.predictors for x in predictor.dense)
    for column in (*dense, *likelihood.outcomes):
        is_usual = column == column[-1]
        usual = weights[is_usual].sum()
        rare = np.flatnonzero(is_usual if usual < total / 2 else ~is_usual)
        least[rare] = np.minimum(least[rare], min(usual, total - usual))
    for entries in (predictor.sparse.tocoo() for predictor in likelihood.predictors):
        np.minimum.at(
            least, entries.row, np.bincount(entries.col, weights[entries.row])[entries.col]
        )
    return 1 / np.maximum(least, 1)
