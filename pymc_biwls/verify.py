"""Before sampling, compare the assembled target with the model's own log density.

The reference is `model.logp()` as PyMC built it, run by PyTensor: it passes through none of the
code that reads a model. Only differences between points count, and a check that could not run has
not passed.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.logprob.utils import ParameterValueError
from pytensor.compile.mode import Mode as CompileMode
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.rewriting.utils import rewrite_graph

from pymc_biwls.engine.mode import Mode
from pymc_biwls.engine.target import Target
from pymc_biwls.errors import USE_NUTS, InvalidDataError, UnsupportedModelError, quoted
from pymc_biwls.evaluation import Evaluator, copied, evaluate, flattened, runnable
from pymc_biwls.recognize.reader import Recognition

PointType = Mapping[str, np.ndarray]

_TOLERANCE = 1e-3  # in log density, so a thousandth of any probability, however large the density
_DISTANCES = (2.0, -2.0, 4.0)  # in posterior sds
_SHRINKAGES = (1.0, 0.1, 1e-3)  # of those distances, where constraints rule out the longer
_ROUNDED_ROW = 0.01  # PyMC's own rounding error in a row, from which a point shows nothing
_MODERATE = 30.0  # no transform of a value this small rounds to the edge of its range
_AS_IT_STANDS = CompileMode(linker="py", optimizer=None)


class Reference:
    """PyMC's log density at points of its own."""

    def __init__(self, recognition: Recognition) -> None:
        self._terms = recognition.graph.untouched
        self._inputs = list(recognition.graph.value_variables.values())
        self._likelihoods = {x.name for x in recognition.structure.likelihoods}
        self._plain = self._function(list(self._terms.values()))

    def _function(self, outputs: list[Variable]) -> Callable[[PointType], list[np.ndarray]]:
        modes = {"mode": _AS_IT_STANDS, "on_unused_input": "ignore"}
        function = pytensor.function(self._inputs, outputs, **modes)

        def at(point: PointType) -> list[np.ndarray]:
            nonlocal function
            arguments = [point[variable.name] for variable in self._inputs]
            try:
                return function(*arguments)
            except (NotImplementedError, np.exceptions.AxisError):
                function = pytensor.function(
                    self._inputs, flattened(outputs, {}, runnable), **modes
                )
                return function(*arguments)

        return at

    def plain(self, point: PointType) -> float:
        """With no rewrite at all, which is quick but may overflow."""
        try:
            return float(sum(np.sum(term, dtype=float) for term in self._plain(point)))
        except (ValueError, IndexError, AssertionError):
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
        """The terms with every intermediate result off by a unit in its last place, up or down."""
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
        except (ValueError, IndexError, AssertionError):
            return np.nan, np.nan
        broken = {name for name, term in terms.items() if not np.isfinite(term).all()}
        if broken:
            is_moderate = all(np.all(abs(1.0 * value) < _MODERATE) for value in point.values())
            return -np.inf if is_moderate and broken - self._likelihoods else np.nan, 0.0
        errors = []
        for signs in np.random.default_rng(0).choice([-1.0, 1.0], (4, 61)):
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


def verify(
    recognition: Recognition, target: Target, modes: Sequence[Mode], starts: Sequence[np.ndarray]
) -> None:
    """Raise unless the two differ by one constant at the modes and a few sds around them.

    Where PyMC's own arithmetic overflows there, the same is shown around one of `starts`.
    """
    reference, start = Reference(recognition), recognition.graph.initial_point
    given, rng = recognition.coordinates.given_values(start), np.random.default_rng(0)
    around = []
    for mode in modes:
        target.use(mode.metric)
        noise = rng.standard_normal((2, target.structure.size))[[0, 0, 1]]
        offsets = [np.zeros(target.structure.size)]
        for distance, direction in zip(_DISTANCES, noise, strict=True):
            target.at_whitened(distance * direction)
            offsets.append(np.nan_to_num(target.point.coordinates - mode.coordinates))
        around.append(np.array(offsets))

    def agrees(given: PointType) -> bool:
        for centres in ([mode.coordinates for mode in modes], *([x] for x in starts)):
            for shrinkage in _SHRINKAGES:
                points = [x + shrinkage * y for x, y in zip(centres, around, strict=False)]
                if _compare(recognition, reference, target, np.vstack(points), given):
                    return True
        return False

    with np.errstate(all="ignore"):
        if not agrees(given):
            raise reference.fault_at(start) or UnsupportedModelError(
                f"The regression read from {_names(recognition)} could not be checked, because "
                f"PyMC's own log density overflows wherever it was tried. {USE_NUTS}"
            )
        for other in _other_values(recognition, given, rng):
            if np.isfinite(reference.plain(_as_points(recognition, starts[0][None], other)[0])):
                agrees(other)
                break
    target.give(given)


def _other_values(
    recognition: Recognition, given: PointType, rng: np.random.Generator
) -> Iterator[PointType]:
    """Nearby values of the variables that other steps move, some of which may be impossible."""
    for step in (1, -1, 0) if given else ():
        other = {}
        for name, value in given.items():
            if value.dtype.kind == "f":
                moved = value + rng.uniform(-0.5, 0.5, value.shape)
            elif recognition.graph.distributions[name].name == "bernoulli":
                moved = 1 - value
            else:
                moved = value + step
            other[name] = np.asarray(moved, dtype=value.dtype)
        yield other


def _as_points(recognition: Recognition, points: np.ndarray, given: PointType) -> list[PointType]:
    fixed = {recognition.graph.values[name].name: value for name, value in given.items()}
    values = recognition.coordinates.to_values(points, given).items()
    return [fixed | {name: x[row, ...] for name, x in values} for row in range(len(points))]


def _compare(
    recognition: Recognition,
    reference: Reference,
    target: Target,
    points: np.ndarray,
    given: PointType,
) -> bool:
    """Raise if the densities differ; return whether enough of the points could be compared."""
    graph, log_jacobians = recognition.graph, recognition.coordinates.log_jacobians
    theirs, ours = _as_points(recognition, points, given), np.zeros(len(points))
    target.give(given)
    for row, point in enumerate(theirs):
        target.at(points[row])
        ours[row] = target.point.log_f[0]
        if log_jacobians:
            values = {value: point[value.name] for value in graph.values.values()}
            ours[row] -= sum(np.sum(x, dtype=float) for x in evaluate(log_jacobians, values))
    if np.ptp(ours - [reference.plain(point) for point in theirs]) <= _TOLERANCE:
        return True

    expected, errors = np.transpose([reference.careful(point) for point in theirs])
    usable = np.isfinite(expected)
    gaps = (ours - expected)[usable]
    differs = len(gaps) and not np.ptp(gaps) <= _TOLERANCE + 4 * errors[usable].max()
    if differs or (np.isfinite(ours) & (expected == -np.inf)).any():
        fault = None if usable.any() else reference.fault_at(graph.initial_point)
        raise fault or UnsupportedModelError(
            f"The regression read from {_names(recognition)} does not have the model's log density "
            f"(they differ by {np.ptp(gaps) if differs else np.inf:.3g}). Please report it. "
            f"{USE_NUTS}"
        )
    return len(gaps) > 2


def _names(recognition: Recognition) -> str:
    return quoted(likelihood.name for likelihood in recognition.structure.likelihoods)
