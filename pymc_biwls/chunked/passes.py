"""Passes that sum up the light rows, hold the heavy ones, and fetch those that chains will draw."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from pymc_biwls.chunked.pieces import Piece, Pieces
from pymc_biwls.chunked.reading import Reader, own_rows
from pymc_biwls.density.design import Design
from pymc_biwls.density.layout import Part
from pymc_biwls.density.row_pass import log_density
from pymc_biwls.errors import UnsupportedModelError
from pymc_biwls.geometry.bounded_rows import Region, expanded


class Request(NamedTuple):
    """For one likelihood."""

    name: str
    region: Region
    rate: float
    """Each light row is fetched a Poisson number of times, with a mean of this times its bound."""
    most_bytes: float

    def check_room(self, needed: float) -> None:
        if needed > self.most_bytes:
            raise UnsupportedModelError(
                f"Too many rows of '{self.name}' are heavy or would be drawn: they need "
                f"{needed / 1e9:,.2g} GB or more, and there is room for "
                f"{self.most_bytes / 1e9:,.2g} GB. Their number grows with the cube of the "
                "columns, and with rare outcomes, extreme rows and draws. Use fewer of those."
            )


class Summary(NamedTuple):
    """Of one likelihood's rows."""

    heavy: Design
    fetched: Design
    bounds: np.ndarray
    times: np.ndarray
    """Both for each row that was fetched."""
    total_bound: float
    scores: np.ndarray
    gram: np.ndarray
    """These three are sums over the light rows."""


class Passes(NamedTuple):
    pieces: Pieces
    reader: Reader

    def summaries(
        self, purpose: str, requests: dict[int, Request], rng: np.random.Generator
    ) -> dict[int, Summary]:
        task = partial(_summaries, self.reader, requests, int(rng.integers(2**63)))
        return self.pieces.fold(purpose, task, partial(_merged, requests))

    def log_density(self, number: int, multipliers: np.ndarray) -> float:
        """Of one likelihood."""
        task = partial(_log_density, self.reader, number, multipliers)
        return self.pieces.fold("judge a far proposal", task, sum)


def _parts(reader: Reader, piece: Piece) -> Iterator[tuple[int, Part]]:
    for number, likelihood in reader.likelihoods(piece).items():
        if (own := likelihood.take(slice(own_rows(likelihood, piece)))).rows:
            design = Design(own.predictors, own.outcomes, own.rows)
            yield number, Part(own.name, own.family, design, is_unsure=False)


def _log_density(reader: Reader, number: int, multipliers: np.ndarray, piece: Piece) -> float:
    part = dict(_parts(reader, piece)).get(number)
    return log_density(part.family, part.design, multipliers) if part else 0.0


def _summaries(
    reader: Reader, requests: dict[int, Request], seed: int, piece: Piece
) -> dict[int, Summary]:
    rng, found = np.random.default_rng([seed, piece.first_row]), {}
    for number, part in _parts(reader, piece):
        if request := requests.get(number):
            bounds = np.zeros(part.design.rows)
            heavy, scores, gram = expanded(part, request.region, bounds)
            chosen = np.flatnonzero(times := rng.poisson(request.rate * bounds))
            held = part.design.part(heavy), part.design.part(chosen)
            found[number] = Summary(
                *held, bounds[chosen], times[chosen], bounds.sum(), scores, gram
            )
    return found


def _merged(requests: dict[int, Request], results: tuple[dict, ...]) -> dict[int, Summary]:
    merged = {}
    for number, request in requests.items():
        if summaries := [result[number] for result in results if number in result]:
            heavy, fetched, bounds, times, *sums = zip(*summaries, strict=True)
            request.check_room(sum(design.nbytes for design in (*heavy, *fetched)))
            joined = *map(Design.joined, (heavy, fetched)), *map(np.concatenate, (bounds, times))
            merged[number] = Summary(*joined, *map(sum, sums))  # type: ignore[arg-type]
    return merged
