"""A PyMC model's terms and distributions, as plain tensor graphs over its value variables."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pymc import Model
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable, RNGConsumerOp
from pytensor.xtensor import as_xtensor

from pymc_biwls.compat import distribution_name, make_initial_point_expression, ops, resolve_shapes
from pymc_biwls.errors import UnsupportedModelError, quoted
from pymc_biwls.evaluation import Evaluator, constant, operation, stabilised
from pymc_biwls.recognize.inspection import Inspector
from pymc_biwls.recognize.memory import Memory


class Distribution(NamedTuple):
    name: str
    parameters: list[Variable]


class ModelGraph:
    """Everything is keyed by the name that the user gave the variable or Potential.

    `values` holds a tensor input for each free variable, in the model's order. `untouched` holds
    PyMC's own log densities, element by element, and the Potentials; `terms` the same, tidied.
    """

    def __init__(
        self,
        model: Model,
        start: Mapping[str, np.ndarray] | None = None,
        memory: Memory | None = None,
    ) -> None:
        self.model, self.memory = model, memory or Memory()
        self.initial_point = start = dict(start or _initial_point(model, self.memory))
        self.value_variables = {rv.name: model.rvs_to_values[rv] for rv in model.free_RVs}
        self.values = {
            name: pt.TensorType(value.dtype, start[value.name].shape)(value.name)
            for name, value in self.value_variables.items()
        }
        self.inspector = Inspector({value: start[value.name] for value in self.values.values()})

        sources = [*model.free_RVs, *model.observed_RVs, *model.potentials]
        distributions = {rv.name: _distribution(rv) for rv in model.basic_RVs}
        parameters = [x for found in distributions.values() for x in found.parameters]
        observed = [model.rvs_to_values[rv] for rv in model.observed_RVs]
        logps = self.memory("log densities", lambda: _log_densities(model, sources))
        self.untouched = {source.name: term for source, term in zip(sources, logps, strict=True)}
        graphs = [*logps, *observed, *model.replace_rvs_by_values(parameters)]
        inputs, graphs = self.as_tensors(graphs)
        stand_ins = dict(zip(inputs, self.values.values(), strict=True))
        tidied = iter(self.inspector.tidy(graphs, stand_ins))
        self.terms = {source.name: next(tidied) for source in sources}
        self.observed = {rv.name: next(tidied) for rv in model.observed_RVs}
        self.distributions = {
            name: Distribution(found.name, [next(tidied) for _ in found.parameters])
            for name, found in distributions.items()
        }

    def as_tensors(self, outputs: list[Variable]) -> tuple[list[Variable], list[Variable]]:
        """Inputs and outputs for graphs over the model's value variables, with nothing tidied."""
        reached = list(ancestors(outputs))
        if any(map(_is_random, reached)):
            outputs = _without_random_shapes(outputs)
        if not any(map(_has_dims, [*reached, *self.value_variables.values()])):
            return list(self.value_variables.values()), outputs
        replaced = {value: self.values[name] for name, value in self.value_variables.items()}
        return list(self.values.values()), _without_dims(outputs, replaced)

    def transform(self, name: str) -> str:
        """The name of a free variable's transform, or nothing."""
        return getattr(self.model.rvs_to_transforms[self.model[name]], "name", "")


def _log_densities(model: Model, sources: list[Variable]) -> list[Variable]:
    try:
        logps = model.logp(sum=False)
    except (ValueError, NotImplementedError) as error:
        raise UnsupportedModelError(
            f"PyMC cannot build the log density of {quoted(x.name for x in sources)}: {error}"
        ) from error
    if any(map(_is_random, ancestors(logps))):
        for source, logp in zip(sources, logps, strict=True):
            for draw in filter(_is_random, ancestors(_without_random_shapes([logp]))):
                raise UnsupportedModelError(
                    f"The log density of '{source.name}' is itself random, through {draw.owner.op}."
                    " Exact sampling needs the full data: remove the minibatch or simulator."
                )
    return logps


def _initial_point(model: Model, memory: Memory) -> dict[str, np.ndarray]:
    """`model.initial_point()`, which compiles a function, only where a value is drawn at random."""
    if (evaluator := memory("initial point", lambda: _initial_evaluator(model))) is None:
        return model.initial_point(random_seed=0)
    values = zip(model.value_vars, evaluator(), strict=True)
    return {variable.name: np.array(value, dtype=variable.dtype) for variable, value in values}


def _initial_evaluator(model: Model) -> Evaluator | None:
    graphs = make_initial_point_expression(
        free_rvs=model.free_RVs,
        rvs_to_transforms=model.rvs_to_transforms,
        initval_strategies=model.rvs_to_initial_values,
        return_transformed=True,
    )
    if any(map(_is_random, ancestors(graphs))):  # often for its shape alone
        graphs = stabilised(graphs, "ShapeOpt", "specialize")
    is_plain = not any(_has_dims(x) or _is_random(x) for x in ancestors(graphs))
    return Evaluator([], graphs) if is_plain else None


def _is_random(variable: Variable) -> bool:
    return variable.owner is not None and isinstance(variable.owner.op, RNGConsumerOp)


def _has_dims(variable: Variable) -> bool:
    return hasattr(variable.type, "dims")


def _without_dims(outputs: list[Variable], values: dict[Variable, Variable]) -> list[Variable]:
    named = {
        old: as_xtensor(new, dims=old.type.dims) if _has_dims(old) else new
        for old, new in values.items()
    }
    tensors = [output.values if _has_dims(output) else output for output in outputs]
    tensors = clone_replace(tensors, named, rebuild_strict=False)
    return rewrite_graph(tensors, include=("lower_xtensor",), clone=False)


def _without_random_shapes(outputs: list[Variable]) -> list[Variable]:
    """A log density may mention a random variable for its shape, and for nothing else."""
    shapes = [x for x in ancestors(outputs) if operation(x) in (ops.Shape, ops.Shape_i)]
    return clone_replace(outputs, dict(zip(shapes, resolve_shapes(shapes), strict=True)))


def _distribution(rv: Variable) -> Distribution:
    """The name and parameters of a distribution that a family or a Normal prior might match."""
    while operation(rv) in (ops.XTensorFromTensor, ops.SpecifyShape):
        rv = rv.owner.inputs[0]
    node, kind = rv.owner, operation(rv)
    if kind is ops.XRV:
        return Distribution(node.op.core_op.name, _aligned_parameters(rv))
    if kind in (ops.MixtureRV, ops.HurdleRV):
        weights, *components = node.inputs[1:]
        if [operation(component) for component in components[:1]] == [ops.DiracDeltaRV]:
            point, rest = components[0].owner.inputs[-1], _distribution(components[-1])
            if len(components) == 2 and not np.any(constant(point)):
                name = f"{'hurdle' if kind is ops.HurdleRV else 'zero_inflated'}_{rest.name}"
                return Distribution(name, [weights[..., 1], *rest.parameters])
    if kind is ops.RandomWalkRV:
        first, step = (_distribution(part) for part in node.inputs[:2])
        if first.name == step.name == "normal" and rv.ndim == 1:
            return Distribution("gaussian_random_walk", [*first.parameters, *step.parameters])
    if kind is ops.ZeroSumNormalRV:
        return Distribution(distribution_name(kind), [node.inputs[2]])
    # A subclass, or a CustomDist, may borrow a name and change the density.
    is_stock = kind.__module__.startswith(("pytensor.", "pymc.distributions"))
    if is_stock and not issubclass(kind, ops.CustomDistRV) and issubclass(kind, RandomVariable):
        return Distribution(node.op.name, list(node.op.dist_params(node)))
    return Distribution(kind.__name__.removesuffix("RV"), [])


def _aligned_parameters(rv: Variable) -> list[Variable]:
    """The parameters of a `pymc.dims` distribution, with axes in the order of its own."""
    aligned = []
    for parameter in rv.owner.op.dist_params(rv.owner):
        own = parameter.type.dims
        missing = [dim for dim in rv.type.dims if dim not in own]
        order = [*rv.type.dims, *(dim for dim in own if dim not in rv.type.dims)]
        aligned.append((parameter.expand_dims(missing) if missing else parameter).transpose(*order))
    return aligned
