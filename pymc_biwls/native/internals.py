"""Every name that PyMC, PyTensor, Numba or Bambi keep private and this package needs.

The version bounds in pyproject.toml exist for this file.
"""

from collections.abc import Callable
from typing import Any

from pymc.step_methods import NUTS, STEP_METHODS
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph


def reference_counts(are_needed: bool) -> dict[str, bool]:
    """Numba's option for its reference counting, without which short calls are much faster."""
    return {"_nrt": are_needed}


def define(source: str, name: str, names: dict[str, Any], key: str | None = None) -> Callable:
    """Define a function from source; with `key`, Numba may cache it in PyTensor's folder."""
    from pytensor.link.numba.cache import compile_numba_function_src

    scope = names | {"__name__": __name__}  # Numba imports this module when it loads the cache
    return compile_numba_function_src(source, name, scope, cache_key=key)


def jit_graph(graph: FunctionGraph) -> Callable:
    """PyTensor's own Numba function for a rewritten graph."""
    from pytensor.link.numba.dispatch.basic import numba_funcify_ensure_cache

    return numba_funcify_ensure_cache(graph)[0]


def jit_scalar(node: Apply) -> Callable:
    """PyTensor's own Numba function for the scalar operation of an Elemwise node."""
    from pytensor.link.numba.dispatch.basic import numba_funcify

    scalar_node = node.op.make_scalar_node(*node.inputs)
    return numba_funcify(node.op.scalar_op, node=scalar_node)


def suits_gradient_sampler(variable: Variable) -> bool:
    """Whether PyMC would give this random variable to NUTS, given a gradient."""
    return max(STEP_METHODS, key=lambda method: method._competence(variable, True)) is NUTS


def default_cores() -> int:
    """How many cores `pm.sample` uses unless it is told."""
    from pymc.sampling.parallel import _cpu_count

    return max(1, min(4, _cpu_count()))


def as_bambi_fit(model: Any, idata: Any, omit_offsets: bool, include_response_params: bool) -> Any:
    """What a Bambi model's `fit` makes of PyMC's draws: above all, an intercept uncentred."""
    idata = model.backend._clean_results(idata, omit_offsets, include_response_params)
    model.backend.fit = True
    return idata


def stored_value(shared: Variable) -> Any:
    """The very object that a shared variable holds; `pm.set_data` replaces it."""
    return shared.container.storage[0]
