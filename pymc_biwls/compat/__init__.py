"""All that the package uses of its libraries beyond their documented names."""

# ruff: noqa: F401
import ctypes
from collections.abc import Callable
from multiprocessing import forkserver
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor
from pymc.backends.arviz import DataTreeConverter
from pymc.distributions.multivariate import _LKJCholeskyCovRV
from pymc.initial_point import make_initial_point_expression, make_initial_point_fns_per_chain
from pymc.logprob.utils import ParameterValueError, local_check_parameter_to_ninf_switch
from pymc.pytensorf import resolve_shapes, rewrite_pregrad
from pymc.sampling.parallel import _cpu_count
from pymc.stats.convergence import SamplerWarning, WarningType, log_warnings, run_convergence_checks
from pymc.step_methods import STEP_METHODS
from pymc.step_methods.compound import BlockedStep, StepMethodState
from pymc.step_methods.state import dataclass_state
from pymc.util import get_default_varnames, get_random_generator, get_value_vars_from_user_vars
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import in2out
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.rewriting.basic import topo_constant_folding
from pytensor.tensor.rewriting.subtensor import local_blockwise_inc_subtensor
from pytensor.tensor.subtensor import IncSubtensor, unflatten_index_variables


def distribution_name(kind: Any) -> str:
    """Of a random operation's class: the name that families register, if it is a basic one."""
    return kind.name if issubclass(kind, RandomVariable) else kind.__name__.removesuffix("RV")


def _names(*distributions: Any) -> set[str]:
    return {distribution_name(distribution.rv_type) for distribution in distributions}


# Priors, in the coordinates that PyMC's default transforms give them
LOG_CONCAVE = {"gaussian_random_walk", distribution_name(_LKJCholeskyCovRV)}
LOG_CONCAVE |= _names(pm.Normal, pm.MvNormal, pm.ZeroSumNormal, pm.TruncatedNormal, pm.LogNormal)
LOG_CONCAVE |= _names(pm.Flat, pm.Laplace, pm.Logistic, pm.Uniform, pm.Beta, pm.Dirichlet)
LOG_CONCAVE |= _names(pm.HalfNormal, pm.HalfCauchy, pm.HalfStudentT, pm.HalfFlat, pm.Exponential)
LOG_CONCAVE |= _names(pm.Gamma, pm.InverseGamma, pm.Weibull, pm.LKJCorr)
ONE_PEAK = LOG_CONCAVE | _names(pm.StudentT, pm.Cauchy, pm.VonMises)
LOCATION_SCALE = _names(pm.StudentT, pm.Laplace, pm.Cauchy, pm.Logistic)


def reference_counts(are_needed: bool) -> dict[str, bool]:
    """Numba's option for its reference counting, without which short calls are much faster."""
    return {"_nrt": are_needed}


_word_at, _OBJECT_HEAD = ctypes.c_size_t.from_address, object.__basicsize__


def address_of(array: np.ndarray) -> int:
    """As C's `PyArray_DATA` reads it, which is far quicker than `array.ctypes.data`."""
    return _word_at(id(array) + _OBJECT_HEAD).value


def define(source: str, name: str, names: dict[str, Any], key: str | None = None) -> Callable:
    """Define a function from source; with `key`, Numba may cache it in PyTensor's folder."""
    scope = names | {"__name__": __name__}  # Numba imports this module when it loads the cache
    return compile_numba_function_src(source, name, scope, cache_key=key)


def ready_for_gradient(output: Variable) -> Variable:
    """As PyMC prepares a log density: stabilised, and minus infinity where a check fails."""
    return rewrite_pregrad(_rewritten([output], in2out(local_check_parameter_to_ninf_switch))[0])


def _rewritten(outputs: list[Variable], rewriter: Any) -> list[Variable]:
    graph = FunctionGraph(outputs=outputs, clone=True, copy_inputs=False)
    rewriter.rewrite(graph)
    return graph.outputs


def with_constants_folded(outputs: list[Variable]) -> list[Variable]:
    return _rewritten(outputs, topo_constant_folding)


def with_whole_updates(outputs: list[Variable]) -> list[Variable]:
    """A batch of indexed updates as one, which the Python linker would otherwise loop over."""
    return _rewritten(outputs, in2out(local_blockwise_inc_subtensor))


def jit_graph(inputs: list[Variable], outputs: list[Variable], for_python: bool) -> Callable:
    """PyTensor's own Numba function, which has no storage that threads would share."""
    from pytensor.link.numba.dispatch.basic import numba_funcify_ensure_cache  # slow to import

    function = pytensor.function(inputs, outputs, mode="NUMBA", on_unused_input="ignore")
    if for_python:
        return function.vm.jit_fn
    return numba_funcify_ensure_cache(function.maker.fgraph)[0]


def jit_scalar(node: Apply) -> Callable:
    """PyTensor's own Numba function for the scalar operation of an Elemwise node."""
    from pytensor.link.numba.dispatch.basic import numba_funcify

    scalar_node = node.op.make_scalar_node(*node.inputs)
    return numba_funcify(node.op.scalar_op, node=scalar_node)


class ScanStep(NamedTuple):
    """The inner graph of one output of a scan, with what each of its inputs stands for."""

    output: Variable
    initial: Variable
    taps: dict[Variable, tuple[Variable, int]]
    """The outer output, which begins with its initial values, and the index of the first value."""
    sequences: dict[Variable, Variable]
    constants: dict[Variable, Variable]


def scan_step(output: Variable) -> ScanStep | None:
    """Of a scan that feeds all its outputs back, for a fixed number of steps."""
    node = output.owner
    op, inner, outer = node.op, node.op.inner_inputs, node.inputs
    lags = [*op.info.mit_sot_in_slices, *op.info.sit_sot_in_slices]
    if len(node.outputs) != len(lags) or op.info.as_while:
        return None
    buffer = [*op.outer_mitsot(outer), *op.outer_sitsot(outer)][output.index]
    if not (buffer.owner and isinstance(buffer.owner.op, IncSubtensor)):
        return None
    taps = [(x, lag - min(own)) for x, own in zip(node.outputs, lags, strict=True) for lag in own]
    return ScanStep(
        op.inner_outputs[output.index],
        buffer.owner.inputs[1],
        dict(zip([*op.inner_mitsot(inner), *op.inner_sitsot(inner)], taps, strict=True)),
        dict(zip(op.inner_seqs(inner), op.outer_seqs(outer), strict=True)),
        dict(zip(op.inner_non_seqs(inner), op.outer_non_seqs(outer), strict=True)),
    )


def suits_gradient_sampler(variable: Variable) -> bool:
    """Whether PyMC would give this random variable to NUTS, given a gradient."""
    return max(STEP_METHODS, key=lambda method: method._competence(variable, True)) is pm.NUTS


def preload_in_workers() -> None:
    """Have a fork server that has yet to start import, once, what each worker would otherwise."""
    modules = forkserver._forkserver._preload_modules  # type: ignore[attr-defined]
    forkserver.set_forkserver_preload([*dict.fromkeys([*modules, f"{__name__}.preloaded"])])


def default_cores() -> int:
    """How many cores `pm.sample` uses unless it is told."""
    return max(1, min(4, _cpu_count()))


def as_bambi_fit(model: Any, idata: Any, omit_offsets: bool, include_response_params: bool) -> Any:
    """What a Bambi model's `fit` makes of PyMC's draws: above all, an intercept uncentred."""
    idata = model.backend._clean_results(idata, omit_offsets, include_response_params)
    model.backend.fit = True
    return idata


def stored_value(shared: Variable) -> Any:
    """The very object that a shared variable holds; `pm.set_data` replaces it."""
    return shared.container.storage[0]
