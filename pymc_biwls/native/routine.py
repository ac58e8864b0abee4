"""Compiled routines with one C signature, so that each compiles and caches on its own.

A routine takes arrays and returns nothing. Binding it to arrays gives a *handle*: the address of a
table that holds the routine's address, then each array's address and shape. Python calls a bound
routine without the GIL; compiled code calls it with `call(handle)`. The chain loop is therefore
compiled once for all models, and a family's pass once for all data.
"""

import ctypes
import hashlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
import pymc
import pytensor
import scipy
from llvmlite import ir
from numba.extending import intrinsic, overload

from pymc_biwls.native.internals import define, reference_counts

_SIGNATURE = numba.void(numba.types.CPointer(numba.int64))
_PROTOTYPE = ctypes.CFUNCTYPE(None, ctypes.c_int64)
_PROTOTYPE_WITH_GIL = ctypes.PYFUNCTYPE(None, ctypes.c_int64)
_BRIEF = 400_000  # multiply-adds: about a tenth of a millisecond
_loaded: dict[tuple, Any] = {}
_loading = threading.Lock()

compiled: list[str] = []
"""The names of the routines that this process compiled, as opposed to loaded from disk."""


def loop(
    function: Callable, *, reorder: bool = False, inline: bool = False, may_allocate: bool = False
) -> Callable:
    """Jit a function for other compiled code. Only with `reorder` may its sums be regrouped."""
    return numba.njit(
        function,
        error_model="numpy",
        fastmath={"contract", "reassoc", "nsz"} if reorder else {"contract"},
        forceinline=inline,
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
        **reference_counts(may_allocate),
    )


def inlined(function: Callable) -> Callable:
    """Jit a function into its callers, whose loops then vectorise."""
    return loop(function, inline=True)


def summing(function: Callable) -> Callable:
    """Jit a function whose sums vectorise."""
    return loop(function, reorder=True)


@intrinsic
def call(typing_context: Any, handle: Any) -> tuple:
    """Run a bound routine from compiled code."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        table = builder.inttoptr(arguments[0], ir.IntType(64).as_pointer())
        prototype = ir.FunctionType(ir.VoidType(), [table.type])
        builder.call(builder.inttoptr(builder.load(table), prototype.as_pointer()), [table])
        return context.get_dummy_value()

    return numba.void(numba.int64), generate


@intrinsic
def _pointer(typing_context: Any, address: Any) -> tuple:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(numba.int64), generate


@cache
def source_digest(*files: str) -> str:
    """Hash the given source files, this folder and the compilers' versions, for a cache key."""
    versions = (package.__version__ for package in (numba, pymc, pytensor, scipy))
    digest = hashlib.sha256(" ".join(versions).encode())
    for path in [*sorted(Path(__file__).parent.glob("*.py")), *map(Path, files)]:
        digest.update(path.read_bytes())
    return digest.hexdigest()


class Routine:
    """A compiled function bound to its arrays, which it keeps alive.

    Parameters
    ----------
    name, key
        Together they identify the code in the disk cache.
    build
        Returns the jitted function. It runs only when the cache has no entry, so a warm start
        builds and rewrites no graph.
    arrays
        The function's arguments, all C-contiguous.
    """

    def __init__(
        self, name: str, key: str, build: Callable[[], Callable], arrays: Sequence[np.ndarray]
    ) -> None:
        layout = tuple((array.dtype, array.ndim) for array in arrays)
        with _loading:
            if (name, key, layout) not in _loaded:
                _loaded[name, key, layout] = _load(name, key, build, layout)
        address = _loaded[name, key, layout].address
        table = [address]
        for array in arrays:
            if not array.flags.c_contiguous:
                raise TypeError(f"The routine {name} was given an array that is not contiguous.")
            table += (array.ctypes.data, *array.shape)
        self._arrays = tuple(arrays)
        self.parts: tuple = ()
        self._table = np.array(table, dtype=np.int64)
        self._address = address
        self.handle: int = self._table.ctypes.data

    def __call__(self, work: float = np.inf) -> None:
        """Run. With little `work`, keep the GIL: handing it over and back would take longer."""
        (_PROTOTYPE if work > _BRIEF else _PROTOTYPE_WITH_GIL)(self._address)(self.handle)


def bind(function: Callable, *arrays: np.ndarray) -> Routine:
    """Bind a jitted function whose code lies in its own file and in this folder."""
    key = source_digest(function.py_func.__code__.co_filename)  # type: ignore[attr-defined]
    return Routine(function.__name__, key, lambda: function, arrays)


@loop
def _call_each(handles: np.ndarray) -> None:
    for handle in handles:
        call(handle)


def in_order(routines: Sequence["Routine | Callback"]) -> Routine:
    """One routine that runs several."""
    routine = bind(_call_each, np.array([part.handle for part in routines], dtype=np.int64))
    routine.parts = tuple(routines)
    return routine


class Callback:
    """A Python function behind a handle, for compiled code to call."""

    def __init__(self, function: Callable[[], object]) -> None:
        self._function = _PROTOTYPE(lambda table: function())
        self._table = np.array([ctypes.cast(self._function, ctypes.c_void_p).value], np.int64)
        self.handle: int = self._table.ctypes.data


class Halt:
    """A flag by which any thread stops compiled loops, with the error that they should raise."""

    def __init__(self) -> None:
        self.flag = np.zeros(1, dtype=bool)
        self._error: BaseException | None = None

    def set(self, error: BaseException) -> None:
        self._error = self._error or error
        self.flag[0] = True

    def check(self) -> None:
        if self._error is not None:
            raise self._error


def in_parallel(routines: Sequence[Routine], helpers: Executor, halt: Halt) -> Callback:
    """Independent routines, shared out among threads."""

    def share_out() -> None:
        try:
            list(helpers.map(Routine.__call__, routines))
        except BaseException as error:  # it cannot cross the compiled caller
            halt.set(error)

    return Callback(share_out)


def interruptibly(routine: Routine, halt: Halt) -> None:
    """Run a long routine aside: Python sees no Ctrl-C while this thread is in compiled code."""
    with ThreadPoolExecutor(1) as aside:
        try:
            running = aside.submit(routine)
            while wait([running], timeout=0.1).not_done:
                pass
        except KeyboardInterrupt as interrupt:
            halt.set(interrupt)


def _load(name: str, key: str, build: Callable[[], Callable], layout: tuple) -> Any:
    arguments, slot = [], 1
    for dtype, ndim in layout:
        shape = "".join(f"table[{slot + 1 + axis}], " for axis in range(ndim))
        scalar_type = "bool_" if dtype.kind == "b" else dtype.name
        arguments.append(f"carray(pointer(table[{slot}]), ({shape}), np.{scalar_type})")
        slot += 1 + ndim

    def body(*arrays: np.ndarray) -> None:
        """Stands for the jitted function until Numba misses the cache and asks for it."""

    @cache
    def build_once() -> Callable:
        compiled.append(name)
        return build()

    @overload(body, strict=False, jit_options={"no_cfunc_wrapper": True})
    def implement(*arrays: Any) -> Callable:
        function = build_once()
        return define("def forward(*arrays): function(*arrays)", "forward", {"function": function})

    entry = define(
        f"def biwls_{name}(table): body({', '.join(arguments)})",
        f"biwls_{name}",
        {"body": body, "carray": numba.carray, "pointer": _pointer, "np": np},
        key=hashlib.sha256(f"{key} {layout}".encode()).hexdigest(),
    )
    return numba.cfunc(_SIGNATURE, cache=pytensor.config.numba__cache)(entry)
