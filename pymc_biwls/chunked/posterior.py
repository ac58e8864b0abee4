"""A model made ready to sample, from a few passes over its data."""

import copy
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import psutil
from pymc import Model
from pytensor.graph.traversal import ancestors

from pymc_biwls.check import check
from pymc_biwls.chunked.passes import Passes, Request, Summary
from pymc_biwls.chunked.pieces import Piece, Pieces, Rows
from pymc_biwls.chunked.pilot import Pilot, draw_pilot, witnesses
from pymc_biwls.chunked.queue import SPARE_ROWS, Queue, shuffled
from pymc_biwls.chunked.reading import Reader, as_labelled, in_chunks, own_rows, set_rows
from pymc_biwls.density.density import Density
from pymc_biwls.density.design import Design
from pymc_biwls.density.layout import Part, lay_out
from pymc_biwls.errors import UnsupportedModelError, quoted, refusing
from pymc_biwls.explanation import split_line
from pymc_biwls.geometry.bounded_rows import Region, expanded, light_rows, moving
from pymc_biwls.geometry.curvature import Curvature
from pymc_biwls.geometry.mode import Mode, climb
from pymc_biwls.geometry.whitening import Whitening
from pymc_biwls.heartbeat import log
from pymc_biwls.matrices import dense
from pymc_biwls.mcmc.closing import MOST_REPEATS
from pymc_biwls.posterior import Options, Posterior, one_blas_thread
from pymc_biwls.regression import Likelihood

_FIRST_ROWS = 10_000  # on which a model is judged before any pass
_MOST_COLUMNS = 2000  # each piece has a dense Gram matrix of this order
_MOST_STEPS = 12  # Newton's method takes two or three from the pilot's mode
_WARM_UP = 200  # draws, about
_COPIES = 4  # of the rows held, while they are merged and sent
_MOST_SURPLUS = 100  # times the rate that is wanted, where the pilot may know the bounds poorly
_PROBES = 64
_HOLD_THEM = "Hold the data in memory, or fewer of their rows."


class Demand(NamedTuple):
    """What the chains will draw, which the last pass fetches."""

    chains: int
    draws: int
    rng: np.random.Generator


class ChunkedPosterior(Posterior):
    """Its graph is of a copy of the model, and `for_chain` gives each chain rows of its own."""

    def __init__(
        self,
        model: Model,
        options: Options,
        data: Mapping[str, Any],
        demand: Demand,
        shows_progress: bool,
    ) -> None:
        self.pieces, self._demand = Pieces(as_labelled(model, data), shows_progress), demand
        super().__init__(model, options)
        self.pieces.shows_progress = False  # the chains have their own

    def _prepare(self, model: Model, start: Any, begin: Callable[[str], None]) -> None:
        began, first = time.perf_counter(), self.pieces.first_rows(_FIRST_ROWS)
        with one_blas_thread():
            reader = Reader.of(model, first)
            _check_suitable(reader, Piece(0, first))
            begin("drawing a pilot sample of the rows")
            pilot = draw_pilot(self.pieces, reader)
            _check_suitable(reader, anchors := witnesses(pilot, reader))
            self._passes = Passes(self.pieces, reader := reader.anchored_by(anchors))
            self._adopt(recognition := reader.recognition(pilot.piece))
            likelihoods = in_chunks(recognition, pilot.rows)
            with refusing(f"prepare the log density of {quoted(self.coordinates.blocks)}"):
                self.layout = lay_out(recognition.regression, as_read=likelihoods)
                density = self._weighted(likelihoods, pilot)
                self.modes = self._search(Curvature(density), self.initial_point)
                starts = self._starts(self.initial_point)
                check(self.graph, self.coordinates, Density(self.layout, {}), self.modes, starts)
            if len(self.modes) > 1:
                raise UnsupportedModelError(
                    f"The posterior has {len(self.modes)} modes, and the bounds that data= needs "
                    f"hold around one. Choose priors that single it out, or: {_HOLD_THEM}"
                )
            begin("bounding the rows")
            self._settle(density, list(likelihoods))
        self._leave_out_rows(model, first, {x.name for x in likelihoods.values()})
        self.search_seconds = time.perf_counter() - began
        log.info(f"BIWLSMetropolis: {split_line(self.layout)}")

    def _weighted(self, likelihoods: dict[int, Likelihood], pilot: Pilot) -> Density:
        """The density in which the pilot's rows stand for all."""
        parts = list(self.layout.parts)
        for number, likelihood in likelihoods.items():
            assert likelihood.origins is not None
            rows = np.arange(own_rows(likelihood, pilot.piece))
            design = parts[number].design.weighted(rows, pilot.weights[likelihood.origins[rows]])
            parts[number] = parts[number]._replace(design=design)
        return Density(self.layout._replace(parts=parts), {})

    def _settle(self, pilot: Density, numbers: list[int]) -> None:
        """Newton's method, with the heavy rows as they are, until the bounds cover the draws."""
        (mode,), spans, moves = self.modes, self.layout.spans, moving(self.layout)
        gram = pilot.working_model([mode.coordinates]).gram
        grams = {k: dense(gram[spans[k]][:, spans[k]]) for k in numbers}
        for _ in range(_MOST_STEPS):
            centre, parts = pilot.multipliers_at(mode.coordinates), list(self.layout.parts)
            with refusing("bound the rows"):
                regions = {
                    k: Region.of(centre[spans[k]], grams[k], moves[spans[k]]) for k in numbers
                }
            requests = {k: self._request(pilot.layout.parts[k], regions[k]) for k in numbers}
            summaries = self._passes.summaries("sum up the light rows", requests, self._demand.rng)
            self._queues = {k: self._share_out(k, requests[k], x) for k, x in summaries.items()}
            for k, summary in summaries.items():
                parts[k] = _split(parts[k], regions[k], summary, self._queues[k][0])
            density = Density(self.layout._replace(parts=parts), {})
            with refusing("find the mode"):
                mode = climb(Curvature(density), mode.coordinates)
            points = _around(density, mode)
            if all(regions[k].covers(points[:, spans[k]]) for k in numbers):
                self.layout, self.split, self.modes = density.layout, None, [mode]
                return
            grams = {k: summary.gram for k, summary in summaries.items()}
        raise UnsupportedModelError(
            f"The search for the mode had not settled after {_MOST_STEPS} passes. {_HOLD_THEM}"
        )

    def _request(self, pilot: Part, region: Region) -> Request:
        """Raise if, going by the pilot, the pass would bring more rows than there is room for."""
        design, (chains, draws, _) = pilot.design, self._demand
        weights, bounds = design.outcomes.matrix()[0, : design.rows], np.zeros(design.rows)
        single = design.weighted(np.arange(design.rows), 1 / weights)
        heavy = expanded(pilot._replace(design=single), region, bounds).heavy
        rate = chains * (draws + _WARM_UP) * MOST_REPEATS * region.usual_rate
        rate += chains * SPARE_ROWS / (weights @ bounds + SPARE_ROWS / _MOST_SURPLUS / rate)
        request = Request(pilot.name, region, rate, psutil.virtual_memory().available / _COPIES)
        rows = weights[heavy].sum() - weights @ np.expm1(-rate * bounds)
        request.check_room(rows * design.nbytes / design.rows + 8 * rate * (weights @ bounds))
        return request

    def _share_out(self, number: int, request: Request, summary: Summary) -> list[Queue]:
        chains, _, rng = self._demand
        orders = np.array_split(shuffled(summary, rng), chains)
        request = request._replace(rate=request.rate / chains)
        pairs = zip(orders, rng.integers(2**63, size=chains), strict=True)
        return [
            Queue(self._passes, number, request, summary, order, np.random.default_rng(seed))
            for order, seed in pairs
        ]

    def _leave_out_rows(self, written: Model, rows: Rows, likelihoods: set[str]) -> None:
        """Give the copy its first rows back, which its labels fit, and name what has rows."""
        set_rows(model := self.graph.model, {name: written[name].get_value() for name in rows})
        sources = {model[name] for name in rows}
        self.unrecorded = frozenset({*rows, *likelihoods}).union(
            x.name for x in model.deterministics if sources & set(ancestors([x], model.free_RVs))
        )

    @property
    def attrs(self) -> dict[str, Any]:
        return {"passes": self.pieces.passes}

    def for_chain(self, number: int) -> Posterior:
        own, parts = copy.copy(self), list(self.layout.parts)
        for k, queues in self._queues.items():
            light: Any = parts[k].light
            parts[k] = parts[k]._replace(light=light._replace(whole=queues[number]))
        own.layout = self.layout._replace(parts=parts)
        return own


def _check_suitable(reader: Reader, piece: Piece) -> None:
    recognition = reader.recognition(piece)
    reader.check_apart(piece.rows)
    likelihoods = in_chunks(recognition, piece.rows).values()
    reasons = [f"'{name}' {why}." for name, why in recognition.left_out.items()]
    for likelihood in likelihoods:
        columns = sum(len(x.dense) + x.sparse.shape[1] for x in likelihood.predictors)
        if likelihood.family.envelope is None:
            reasons += [f"'{likelihood.name}' has a family, link or curve with no proven bound."]
        if columns > _MOST_COLUMNS:
            reasons += [f"'{likelihood.name}' has over {_MOST_COLUMNS:,} columns and group levels."]
    if not likelihoods:
        reasons += [f"No likelihood that is read as a regression has {quoted(piece.rows)}."]
    if reasons := [*reasons, *recognition.unread.values()]:
        raise UnsupportedModelError(
            f"This model cannot take data=. {' '.join(dict.fromkeys(reasons))} {_HOLD_THEM}"
        )


def _split(pilot: Part, region: Region, summary: Summary, queue: Queue) -> Part:
    # The pilot knows which predictors all rows share, as no piece does.
    heavy = Design.joined([pilot.design.part(np.arange(0)), summary.heavy])
    sums, row_work = np.array([0, summary.total_bound]), pilot.design.work / pilot.design.rows
    light = light_rows(queue, region, summary.scores, summary.gram, sums, row_work)
    return pilot._replace(design=heavy, light=light)


def _around(density: Density, mode: Mode) -> np.ndarray:
    """The multipliers at draws of the working Gaussian."""
    noise = np.random.default_rng(0).standard_normal((_PROBES, len(mode.coordinates)))
    colour = Whitening(mode.metric, density.leaves).colour
    return np.array([density.multipliers_at(colour(u)[0]) for u in (*noise, *-noise)])
