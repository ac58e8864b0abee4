"""Gamerman's algorithm as published: new weights, mean and covariance at every state."""

from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt

from pymc_biwls.compat import jit_graph
from pymc_biwls.geometry.curvature import Curvature
from pymc_biwls.geometry.whitening import Whitened
from pymc_biwls.mcmc import kernel
from pymc_biwls.mcmc.batch import Batch


class State(NamedTuple):
    """A point with the proposal that leaves it, which is kept until the chain moves."""

    beta: np.ndarray
    log_f: np.ndarray
    mean: np.ndarray
    factor: np.ndarray


@cache
def _formulas() -> SimpleNamespace:
    """The kernel's graphs, compiled once for any number of coefficients."""

    def state() -> State:
        return State(pt.dvector(), pt.dscalar(), pt.dvector(), pt.dmatrix())

    here, there, vector, matrix = state(), state(), pt.dvector(), pt.dmatrix()
    forward, reverse = (kernel.Proposal(x.mean, x.factor) for x in (here, there))
    log_ratio = kernel.log_hastings_ratio(
        here.log_f,
        there.log_f,
        kernel.log_proposal_density(forward, there.beta),
        kernel.log_proposal_density(reverse, here.beta),
    )
    proposal = kernel.iwls_proposal(here.beta, vector, matrix)
    return SimpleNamespace(
        proposal=jit_graph([here.beta, vector, matrix], list(proposal), for_python=True),
        propose=jit_graph([*forward, vector], [kernel.propose(forward, vector)], for_python=True),
        log_ratio=jit_graph([*here, *there], [log_ratio], for_python=True),
    )


class TextbookWalk:
    """A prior that is not Normal enters the proposal by its curvature at `mode`."""

    def __init__(self, whitened: Whitened, mode: np.ndarray, rng: np.random.Generator) -> None:
        self.whitened, self._density, (self._rng,) = whitened, whitened.density, rng.spawn(1)
        self._curvature = Curvature(self._density)
        self._prior_precision = self._curvature.head_prior(mode, self._precision(mode).diagonal())
        self.move_to(mode)

    @property
    def coordinates(self) -> np.ndarray:
        return self._state.beta

    @property
    def work(self) -> float:
        """The cost of a draw, in the units of `Layout.work`; Python's share is the constant."""
        return self._density.work * len(self.coordinates) + 1e6

    def _precision(self, beta: np.ndarray) -> np.ndarray:
        """X'WX"""
        mixing = self._curvature.head_mixing(self._curvature.value_jacobian(beta))
        return self._curvature.likelihood(self._density.working_model([beta]), mixing)

    def state_at(self, beta: np.ndarray) -> State:
        with np.errstate(all="ignore"):
            precision, (log_f, gradient) = self._precision(beta), self._density.at(beta)
        mean, factor = _formulas().proposal(beta, gradient, precision + self._prior_precision)
        return State(beta, np.array(log_f), mean, np.ascontiguousarray(factor))

    def log_ratio(self, here: State, there: State) -> float:
        return float(_formulas().log_ratio(*here, *there)[0])

    def move_to(self, coordinates: np.ndarray) -> float:
        self._state = self.state_at(coordinates.copy())
        return float(self._state.log_f)

    def advance(self, draws: int) -> Batch:
        size, rng = len(self.coordinates), self._rng
        batch = Batch.empty(draws, size)
        for draw in range(draws):
            here = self._state
            noise = rng.standard_normal(size)
            (beta,) = _formulas().propose(here.mean, here.factor, noise)
            there = self.state_at(beta)
            log_ratio = self.log_ratio(here, there)
            failed = not np.isfinite(log_ratio)
            accept = 0.0 if failed else np.exp(min(log_ratio, 0.0))
            if accepted := rng.random() < accept:
                self._state = there
            energy = 0.5 * noise @ noise - here.log_f - (log_ratio if accepted else 0)
            batch.coordinates[draw] = self.coordinates
            batch.statistics[draw] = accept, accepted, 1, failed, failed, energy
        return batch
