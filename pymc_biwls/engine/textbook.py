"""Gamerman's algorithm as published: new weights, mean and covariance at every state."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt

from pymc_biwls.engine import kernel
from pymc_biwls.engine.batch import STATISTICS, Batch
from pymc_biwls.engine.chain import Scheme
from pymc_biwls.engine.curvature import Curvature, working_model
from pymc_biwls.engine.mode import Mode
from pymc_biwls.engine.target import Target


class State(NamedTuple):
    """A point with the proposal that leaves it, which is kept until the chain moves."""

    beta: np.ndarray
    log_f: np.ndarray
    mean: np.ndarray
    factor: np.ndarray


class Formulas(NamedTuple):
    proposal: Callable
    propose: Callable
    log_ratio: Callable


@cache
def compiled_formulas() -> Formulas:
    """The kernel's graphs, compiled once for any number of coefficients."""

    def state() -> State:
        return State(pt.dvector(), pt.dscalar(), pt.dvector(), pt.dmatrix())

    def compiled(inputs: list, outputs: object) -> Callable:
        function = pytensor.function(inputs, outputs, mode="NUMBA")
        return function.vm.jit_fn  # free of shared storage, so threads may share it

    here, there, vector, matrix = state(), state(), pt.dvector(), pt.dmatrix()
    forward, reverse = (kernel.Proposal(x.mean, x.factor) for x in (here, there))
    log_ratio = kernel.log_hastings_ratio(
        here.log_f,
        there.log_f,
        kernel.log_proposal_density(forward, there.beta),
        kernel.log_proposal_density(reverse, here.beta),
    )
    return Formulas(
        compiled(
            [here.beta, vector, matrix], list(kernel.iwls_proposal(here.beta, vector, matrix))
        ),
        compiled([*forward, vector], [kernel.propose(forward, vector)]),
        compiled([*here, *there], [log_ratio]),
    )


class TextbookChain:
    """A prior that is not Normal enters the proposal by its curvature at the mode."""

    def __init__(
        self, target: Target, curvature: Curvature, mode: Mode, rng: np.random.Generator
    ) -> None:
        self.target, self._curvature = target, curvature
        self.streams, self.scheme = rng.spawn(1), Scheme()
        self._formulas = compiled_formulas()
        at_mode = self._likelihood_precision(mode.coordinates)[0]
        self._prior_precision = curvature.head_prior(mode.coordinates, np.diagonal(at_mode))
        self.move_to(mode.coordinates)

    @property
    def coordinates(self) -> np.ndarray:
        return self._state.beta

    @property
    def work(self) -> float:
        """The cost of a draw, in the units of `Structure.work`; Python's share is the constant."""
        return self.target.work * len(self.coordinates) + 1e6

    @property
    def memory(self) -> Any:
        """All that the next draw depends on."""
        return self.streams, self._state, self._prior_precision

    @memory.setter
    def memory(self, memory: Any) -> None:
        self.streams, self._state, self._prior_precision = memory

    def _likelihood_precision(self, beta: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """X'WX, with the log density and gradient from the same pass."""
        mixing = self._curvature.head_mixing(self._curvature.value_jacobian(beta))
        precision = self._curvature.likelihood(working_model(self.target, [beta]), mixing)
        return precision, np.array(self.target.point.log_f[0]), self.target.coordinate_gradient

    def state_at(self, beta: np.ndarray) -> State:
        with np.errstate(all="ignore"):
            precision, log_f, gradient = self._likelihood_precision(beta)
        mean, factor = self._formulas.proposal(beta, gradient, precision + self._prior_precision)
        return State(beta, log_f, mean, np.ascontiguousarray(factor))

    def log_ratio(self, here: State, there: State) -> float:
        return float(self._formulas.log_ratio(*here, *there)[0])

    def move_to(self, coordinates: np.ndarray) -> float:
        self._state = self.state_at(coordinates.copy())
        return float(self._state.log_f)

    def advance(self, draws: int) -> Batch:
        size, rng = len(self.coordinates), self.streams[0]
        batch = Batch(
            np.empty((draws, size)), np.empty((draws, len(STATISTICS))), np.empty((draws, 0))
        )
        for draw in range(draws):
            here = self._state
            noise = rng.standard_normal(size)
            (beta,) = self._formulas.propose(here.mean, here.factor, noise)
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
