"""The sampler's coordinates: the user's value variables, with centred effects standardised.

A variable whose Normal prior depends on other variables is rewritten as mean + scale × z. Centred
and non-centred models thereby become one, and z's prior needs no graph.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, reduce

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_biwls.compat import LOCATION_SCALE
from pymc_biwls.evaluation import BatchEvaluator, Evaluator, constant
from pymc_biwls.recognize import standardising
from pymc_biwls.recognize.crossings import Crossed
from pymc_biwls.recognize.inspection import is_positive
from pymc_biwls.recognize.limits import MOST_SAMPLED_ORDER, check_order
from pymc_biwls.recognize.model_graph import ModelGraph
from pymc_biwls.recognize.pencils import SMALL_ORDER, read_pencil
from pymc_biwls.recognize.recurrences import candidates, inverted
from pymc_biwls.recognize.standardising import Standardisation
from pymc_biwls.regression import Block, Piece

FEWEST_TIED = 4
"""Fewer elements make too short a funnel to trap a chain."""
_FEW_CORRELATED = 8  # variables, below which their Cholesky factor serves as well

_NORMAL_UNDER = {"ZeroSumNormal": "zerosum", "lognormal": "log"}  # their default transforms
_PACKED_FACTOR = "cholesky-cov-packed"
_CONCENTRATED_UNDER = {"gamma": "log", "invgamma": "log", "beta": "logodds"}


class Coordinates:
    """The layout of the sampled variables, their Normal priors, and the way back to the user's.

    `variables` holds the graph input for each sampled variable's coordinates, and `terms` its log
    density in them, unless its prior is Normal or flat. `constraints` are terms that keep the
    scales of standardised variables positive, where nothing else does.

    The terms of `tied` variables should tie their elements together, and `rotated` ones have a
    dense covariance's eigenvectors for a design, under the scales given.
    The `untied` are never taken for fields.
    """

    def __init__(
        self,
        graph: ModelGraph,
        names: Sequence[str],
        untied: Collection[str],
        generic: Collection[str],
    ) -> None:
        self._graph, self.untied = graph, set(untied)
        self._inversions: list[dict[Variable, Variable]] = []
        self._replaced: dict[Variable, Variable] = {}
        self.tied: set[str] = set()
        self.crossed = Crossed()
        self.rotated: dict[str, Variable] = {}
        self._from_values: dict[str, Variable] = {}
        self.blocks: dict[str, Block] = {}
        self.terms: dict[str, Variable] = {}
        self.standardised: set[str] = set()
        self.constraints: list[Variable] = []
        self._log_jacobians: list[Variable] = []
        self.given = {name: value for name, value in graph.values.items() if name not in names}
        size = 0
        for name in names:
            shape = graph.values[name].type.shape
            self.blocks[name] = Block(name, slice(size, size := size + int(np.prod(shape))), shape)
        self.prior_mean, self.prior_precision = np.zeros(size), np.zeros(size)
        self.variables = {name: graph.values[name] for name in names}
        log_jacobians = self._invert_recurrences(generic)
        for name in names:
            if name not in log_jacobians:
                self._add(name)
        for name, log_jacobian in log_jacobians.items():
            (self.terms[name],) = self.rewrite([graph.terms[name].sum() + log_jacobian])

    def rewrite(self, outputs: Sequence[Variable]) -> list[Variable]:
        """Graphs over the model's values, as graphs over the coordinates and the given values."""
        if not self.standardised:
            return list(outputs)
        return reduce(
            self._graph.inspector.tidy, [*self._inversions, self._replaced], list(outputs)
        )

    def _invert_recurrences(self, generic: Collection[str]) -> dict[str, Variable]:
        """Let each series of Normal noise stand for that noise. Returns their log Jacobians.

        PyMC respells a series in a log density, from which the `generic` likelihoods are read.
        """
        graph, inspector, tried = self._graph, self._graph.inspector, set()
        noises = [
            name
            for name in self.variables
            if graph.distributions[name].name == "normal"
            and not (graph.transform(name) or name in self.untied)
        ]
        originals: dict[Variable, Variable] = {}
        log_jacobians: dict[str, Variable] = {}
        parameters = {x: y.parameters for x, y in graph.distributions.items() if x not in generic}
        terms = [
            x
            for name, term in graph.terms.items()
            for x in parameters.get(name) or [term]
            if noises
        ]
        while outputs := [x for x in candidates(terms, inspector) if x not in tried]:
            tried.add(outputs[0])
            # A trend's own noise comes before the slope that it sums.
            names = {self.variables[x]: x for x in sorted(noises, key=self.tied.__contains__)}
            if found := inverted(outputs[0], names, inspector):
                name = names[next(iter(found.replaced))]
                log_scales = pt.broadcast_to(found.log_scales, self.blocks[name].shape)
                series, log_scales = inspector.tidy([found.of_noise, log_scales], dict(originals))
                self._from_values[name] = originals[found.series] = series
                self.variables[name] = found.series
                self._log_jacobians.append(log_scales)
                log_jacobians[name] = log_jacobians.get(name, 0) + log_scales.sum()
                self._inversions.append(found.replaced)
                self.tied.add(name)
                self.standardised.add(name)
                terms = inspector.tidy([*terms, next(iter(found.replaced))], found.replaced)
        return log_jacobians

    def _add(self, name: str) -> None:
        graph, block, value = self._graph, self.blocks[name], self._graph.values[name]
        kind, parameters = graph.distributions[name]
        if graph.transform(name) != (_NORMAL_UNDER | _CONCENTRATED_UNDER).get(kind, ""):
            kind = ""
        elif kind == "lognormal":
            kind = "normal"
        elif kind == "ZeroSumNormal":
            kind, parameters = "normal", [pt.zeros(()), *parameters]
        is_fixed = not any(map(graph.inspector.roots, parameters))
        if any(map(graph.inspector.shape_setters, parameters)):
            kind = ""
        term, change = graph.terms[name], None
        if is_factor := graph.transform(name) == _PACKED_FACTOR and value.ndim == 1:
            change = standardising.sds_and_correlations(value)
        may_tie = name not in self.untied and not graph.transform(name)
        if may_tie and kind == "multivariate_normal":
            least = SMALL_ORDER if is_fixed else _FEW_CORRELATED
            if block.shape[-1] >= least and (pencil := read_pencil(parameters[1], graph.inspector)):
                if precision := pencil.as_sparse_precision():
                    kind, term = "", precision.log_density(value - parameters[0])
                elif rotation := pencil.rotation():
                    change = standardising.rotated(parameters[0], *rotation)
                    self.rotated[name] = rotation[1]
        if kind == "multivariate_normal" and not (change or is_fixed):
            check_order(f"'{name}'", block.shape[-1], MOST_SAMPLED_ORDER)
        is_joint = graph.inspector.size(term) * FEWEST_TIED <= graph.inspector.size(value)

        if may_tie and is_joint and kind not in ("multivariate_normal", "normal", "flat"):
            self.tied.add(name)
            (self.terms[name],) = self.rewrite(graph.inspector.tidy([term], {}))
        elif kind == "normal" and is_fixed:
            mean, sigma = (np.broadcast_to(constant(x), block.shape).ravel() for x in parameters)
            self.prior_mean[block.span] = mean
            self.prior_precision[block.span] = sigma.astype(float) ** -2
        elif change := change or self._standardisation(value, kind, parameters):
            z = self.variables[name] = value.type(name)
            self._from_values[name] = change.from_value(value)
            graph.inspector.point[z] = np.zeros(block.shape, dtype=value.dtype)
            self.standardised.add(name)
            (self._replaced[value],) = self.rewrite([change.to_value(z)])
            self._log_jacobians.append(pt.broadcast_to(change.log_scales, block.shape))
            if is_factor:
                (self.terms[name],) = self.rewrite([term + change.log_scales.sum()])
                return
            if kind in LOCATION_SCALE or kind in _CONCENTRATED_UNDER:
                (self.terms[name],) = self.rewrite([graph.terms[name] + change.log_scales])
                return
            self.prior_precision[block.span] = 1.0
            for scale in parameters[1::2] if kind != "multivariate_normal" else ():
                if not is_positive(scale):
                    self.constraints += self.rewrite([pt.switch(scale > 0, 0.0, -np.inf)])
        elif kind != "flat":
            (self.terms[name],) = self.rewrite([graph.terms[name]])

    def _standardisation(
        self, value: Variable, kind: str, parameters: list[Variable]
    ) -> Standardisation | None:
        if kind == "normal":
            return standardising.shifted(*parameters)
        if kind == "multivariate_normal":
            return standardising.correlated(*parameters)
        if kind == "gaussian_random_walk":
            return standardising.random_walk(value.type.shape[0], *parameters)
        if kind in LOCATION_SCALE and self._graph.inspector.roots(parameters[-1]):
            return standardising.shifted(*parameters[-2:])
        shapes = parameters if kind == "beta" else parameters[:1]
        if kind in _CONCENTRATED_UNDER and any(map(self._graph.inspector.roots, shapes)):
            return standardising.concentrated(kind, *(x.astype("float64") for x in parameters))
        return None

    def piece(self, output: Variable) -> Piece:
        """A graph over the coordinates and the given values, with those that it takes."""
        roots = self._graph.inspector.roots(output)
        sampled = {name: x for name, x in self.variables.items() if x in roots}
        given = {name: x for name, x in self.given.items() if x in roots}
        return Piece(output.astype("float64"), sampled, given)

    def log_density(self) -> Variable:
        """PyMC's, with the standardisation's Jacobian, as a graph over the coordinates."""
        terms = self.rewrite([*self._graph.terms.values(), *self._log_jacobians])
        return pt.sum([term.sum() for term in terms])

    def is_signed(self, name: str) -> bool:
        """Whether the variable is a coefficient, as a Normal, flat, tied or standardised one is."""
        is_scale = self._graph.transform(name) == _PACKED_FACTOR
        return not is_scale and (name not in self.terms or name in self.standardised | self.tied)

    def given_values(self, point: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The part of a PyMC point that other steps sample."""
        return {name: point[value.name] for name, value in self.given.items()}

    def from_point(self, point: Mapping[str, np.ndarray]) -> np.ndarray:
        """The coordinates of a PyMC point."""
        values = self._graph.values
        parts = {name: point[values[name].name] for name in self.blocks}
        if self.standardised:
            standardised = self._standardise(*(np.asarray(point[x.name]) for x in values.values()))
            parts.update(zip(self._from_values, standardised, strict=True))
        return np.concatenate([np.ravel(part) for part in parts.values()], dtype=float)

    def restore(self, draws: np.ndarray, given: Mapping[str, np.ndarray]) -> None:
        """Turn rows of coordinates, in place, into the values of PyMC's value variables."""
        if self.standardised:
            parts = self.split(draws).values()
            restored = self._restore(*parts, *(given[name] for name in self.given))
            for name, part in zip(self._from_values, [*map(np.array, restored)], strict=True):
                draws[:, self.blocks[name].span] = part.reshape(len(draws), -1)

    def split(self, draws: np.ndarray) -> dict[str, np.ndarray]:
        """By the names of PyMC's value variables, each with a leading axis over the rows."""
        values = self._graph.values
        return {
            values[name].name: draws[:, block.span]
            .reshape(len(draws), *block.shape)
            .astype(values[name].dtype, copy=False)
            for name, block in self.blocks.items()
        }

    def to_values(
        self, draws: np.ndarray, given: Mapping[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        self.restore(values := draws.astype(float), given)
        return self.split(values)

    def to_points(self, draws: np.ndarray, given: Mapping[str, np.ndarray]) -> list[dict]:
        """A PyMC point for each row of `draws`."""
        fixed = {self.given[name].name: value for name, value in given.items()}
        values = self.to_values(draws, given).items()
        return [fixed | {name: x[row, ...] for name, x in values} for row in range(len(draws))]

    def log_jacobian(self, point: Mapping[str, np.ndarray]) -> float:
        """Of the map from the coordinates to a PyMC point."""
        if not self.standardised:
            return 0.0
        values = (point[x.name] for x in self._graph.values.values())
        return sum(np.sum(x, dtype=float) for x in self._log_scales(*values))

    @cached_property
    def _log_scales(self) -> Evaluator:
        return Evaluator(list(self._graph.values.values()), self._log_jacobians)

    @cached_property
    def _standardise(self) -> Evaluator:
        return Evaluator(list(self._graph.values.values()), list(self._from_values.values()))

    @cached_property
    def _restore(self) -> BatchEvaluator:
        restored = self.rewrite([self._graph.values[name] for name in self._from_values])
        return BatchEvaluator(list(self.variables.values()), list(self.given.values()), restored)
