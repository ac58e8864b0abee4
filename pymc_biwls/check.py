"""Before sampling, compare the assembled density with the model's own log density.

The reference is `model.logp()` as PyMC built it, run by PyTensor: it passes through none of the
code that reads a model. Only differences between points count, and a check that could not run has
not passed.
"""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode as CompileMode
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors

from pymc_biwls.compat import ParameterValueError, ops, with_constants_folded
from pymc_biwls.density.density import Density
from pymc_biwls.errors import USE_NUTS, InvalidDataError, UnsupportedModelError, quoted
from pymc_biwls.evaluation import Evaluator, copied, flattened, operation, runnable
from pymc_biwls.geometry.mode import Mode
from pymc_biwls.geometry.whitening import Whitening
from pymc_biwls.recognize.coordinates import Coordinates
from pymc_biwls.recognize.model_graph import ModelGraph

PointType = Mapping[str, np.ndarray]

_TOLERANCE = 1e-3  # in log density, so a thousandth of any probability, however large the density
_DISTANCES = np.array([[2.0], [-2.0], [4.0]])  # in posterior sds
_SHRINKAGES = (1.0, 0.1, 1e-3)  # of those distances, where constraints rule out the longer
_ROUNDED_ROW = 0.01  # PyMC's own rounding error in a row, from which a point shows nothing
_MODERATE = 30.0  # no transform of a value this small rounds to the edge of its range
_AS_IT_STANDS = CompileMode(linker="py", optimizer=None)


def _one_at_a_time(function: Callable) -> Callable:
    """A PyTensor function has storage of its own, and fits in other threads may share it."""
    lock = threading.Lock()

    def locked(*arguments: Any) -> Any:
        with lock:
            return function(*arguments)

    return locked


class Reference:
    """PyMC's log density at points of its own."""

    def __init__(self, graph: ModelGraph, likelihoods: Collection[str] = ()) -> None:
        self._terms, self._inputs = graph.untouched, list(graph.value_variables.values())
        self._likelihoods = set(likelihoods)
        self._plain = graph.memory("reference", self._plain_function)

    def _plain_function(self) -> Callable[[PointType], list[np.ndarray]]:
        terms = list(self._terms.values())
        if ops.Eigvalsh in map(operation, ancestors(terms)):  # CAR's, which takes seconds each time
            terms = with_constants_folded(terms)
        return self._function(terms)

    def _function(self, outputs: list[Variable]) -> Callable[[PointType], list[np.ndarray]]:
        modes = {"mode": _AS_IT_STANDS, "on_unused_input": "ignore"}
        function = pytensor.function(self._inputs, outputs, **modes)

        @_one_at_a_time
        def at(point: PointType) -> list[np.ndarray]:
            nonlocal function
            arguments = [point[variable.name] for variable in self._inputs]
            try:
                return function(*arguments)
            except NotImplementedError, np.exceptions.AxisError:
                function = pytensor.function(
                    self._inputs, flattened(outputs, {}, runnable), **modes
                )
                return function(*arguments)

        return at

    def plain(self, point: PointType) -> float:
        """With no rewrite at all, which is quick but may overflow."""
        try:
            return float(sum(np.sum(term, dtype=float) for term in self._plain(point)))
        except ValueError, IndexError, AssertionError:
            return np.nan

    @cached_property
    def _stable_terms(self) -> list[Variable]:
        stages = ("lower_xtensor", "canonicalize", "local_check_parameter_to_ninf_switch")
        terms = [getattr(term, "values", term) for term in self._terms.values()]
        return rewrite_graph(terms, include=(*stages, "stabilize"), clone=True)

    @cached_property
    def _stable(self) -> Callable[[PointType], list[np.ndarray]]:
        return self._function(self._stable_terms)

    @cached_property
    def _rounded(self) -> Evaluator:
        """The terms with every intermediate result off by a few units in its last place."""
        signs, varying = pt.dvector(), set(self._inputs)

        def perturbed(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
            outputs = list(copied(node, inputs))
            if not varying.isdisjoint(inputs):
                for k, x in enumerate(outputs):
                    if isinstance(x.type, pt.TensorType) and x.dtype.startswith("float"):
                        error = np.finfo(x.dtype).eps * signs[len(varying) % signs.shape[0]]
                        outputs[k] = x * (1 + error).astype(x.dtype)
                varying.update(outputs)
            return outputs

        return Evaluator([signs, *self._inputs], flattened(self._stable_terms, {}, perturbed))

    def careful(self, point: PointType) -> tuple[float, float]:
        """The log density as PyMC compiles it, and its rounding error; NaN where it shows nothing.

        Minus infinity stands only for a prior or a Potential that rules the point out.
        """
        try:
            terms = dict(zip(self._terms, self._stable(point), strict=True))
        except ValueError, IndexError, AssertionError:
            return np.nan, np.nan
        broken = {name for name, term in terms.items() if not np.isfinite(term).all()}
        if broken:
            is_moderate = all(np.all(abs(1.0 * value) < _MODERATE) for value in point.values())
            return -np.inf if is_moderate and broken - self._likelihoods else np.nan, 0.0
        errors = []
        for signs in np.random.default_rng(0).choice([-3.0, -2, -1, 1, 2, 3], (4, 61)):
            rounded = self._rounded(signs, *(point[variable.name] for variable in self._inputs))
            changes = [x - y for x, y in zip(rounded, terms.values(), strict=True)]
            if not all(np.all(abs(change) < _ROUNDED_ROW) for change in changes):
                return np.nan, np.nan
            errors.append(sum(abs(np.sum(change, dtype=float)) for change in changes))
        return float(sum(np.sum(term, dtype=float) for term in terms.values())), max(errors)

    def fault_at(self, point: PointType) -> InvalidDataError | None:
        """The error for the first term that is not finite at `point`."""
        for name, term in self._terms.items():
            try:
                if np.isfinite(self._function([term])(point)[0]).all():
                    continue
                fault = "is not finite"
            except ParameterValueError as error:
                fault = f"has parameters that break the rule {str(error).splitlines()[0]}"
            return InvalidDataError(
                f"At the model's initial point, the log density of '{name}' {fault}, and no point "
                "nearby does better. Mend that parameter, or give the variables that it depends "
                "on an initval at which it is valid."
            )
        return None


def check(
    graph: ModelGraph,
    coordinates: Coordinates,
    density: Density,
    modes: Sequence[Mode],
    starts: Sequence[np.ndarray],
) -> None:
    """Raise unless the two differ by one constant at the modes and a few sds around them.

    Where PyMC's own arithmetic overflows there, the same is shown around one of `starts`.
    """
    names = [part.name for part in density.layout.parts] or list(graph.observed or graph.terms)
    reference, rng, around = Reference(graph, names), np.random.default_rng(0), []
    for mode in modes:
        whitening = Whitening(mode.metric, density.leaves)
        noise = rng.standard_normal((2, len(mode.coordinates)))[[0, 0, 1]] * _DISTANCES
        points = [mode.coordinates, *(whitening.colour(u)[0] for u in noise)]
        around.append(np.nan_to_num(points - mode.coordinates))

    def agrees_at(points: np.ndarray, given: PointType) -> bool:
        """Raise if the densities differ; return whether enough of the points could be compared."""
        density.leaves.give(given)
        theirs = coordinates.to_points(points, given)
        ours = np.array([density.at(x)[0] for x in points])
        ours -= [coordinates.log_jacobian(point) for point in theirs]
        if np.ptp(ours - [reference.plain(point) for point in theirs]) <= _TOLERANCE:
            return True
        expected, errors = np.transpose([reference.careful(point) for point in theirs])
        gaps = (ours - expected)[usable := np.isfinite(expected)]
        differs = len(gaps) and not np.ptp(gaps) <= _TOLERANCE + 4 * errors[usable].max()
        if differs or (np.isfinite(ours) & (expected == -np.inf)).any():
            fault = None if usable.any() else reference.fault_at(graph.initial_point)
            raise fault or UnsupportedModelError(
                f"The regression read from {quoted(names)} does not have the model's log density "
                f"(they differ by {np.ptp(gaps) if differs else np.inf:.3g}). Please report it. "
                f"{USE_NUTS}"
            )
        return len(gaps) > 2

    def agrees(given: PointType) -> bool:
        for centres in ([mode.coordinates for mode in modes], *([x] for x in starts)):
            for shrinkage in _SHRINKAGES:
                points = [x + shrinkage * y for x, y in zip(centres, around, strict=False)]
                if agrees_at(np.vstack(points), given):
                    return True
        return False

    with np.errstate(all="ignore"):
        if not agrees(given := coordinates.given_values(graph.initial_point)):
            raise reference.fault_at(graph.initial_point) or UnsupportedModelError(
                f"The regression read from {quoted(names)} could not be checked, because PyMC's "
                f"own log density overflows wherever it was tried. {USE_NUTS}"
            )
        for other in _other_values(graph, given, rng):
            if np.isfinite(reference.plain(*coordinates.to_points(starts[0][None], other))):
                agrees(other)
                break


def _other_values(
    graph: ModelGraph, given: PointType, rng: np.random.Generator
) -> Iterator[PointType]:
    """Nearby values of the variables that other steps move, some of which may be impossible."""
    for step in (1, -1, 0) if given else ():
        other = {}
        for name, value in given.items():
            if value.dtype.kind == "f":
                moved = value + rng.uniform(-0.5, 0.5, value.shape)
            elif graph.distributions[name].name == "bernoulli":
                moved = 1 - value
            else:
                moved = value + step
            other[name] = np.asarray(moved, dtype=value.dtype)
        yield other
