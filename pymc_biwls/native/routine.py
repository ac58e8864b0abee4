"""Compiled routines with one C signature, so that each compiles and caches on its own.

A routine takes arrays, or named tuples of them, and returns nothing. Binding it gives a *handle*:
the address of a table that holds the routine's address, then each array's address and shape. Python
calls a bound routine without the GIL; compiled code calls it with `call(handle, order)`. The chain
loop is therefore compiled once for all models, and a family's pass once for all data.

Each call says to which *order* it wants the log density. A routine that cares binds `ORDER`.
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
from numba.core.cgutils import raw_memmove
from numba.extending import intrinsic, is_jitted

from pymc_biwls.compat import address_of, define, reference_counts, tables
from pymc_biwls.compat.inlining import Inlined

_SIGNATURE = numba.void(numba.types.CPointer(numba.int64), numba.int64)
_PROTOTYPE = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)
_PROTOTYPE_WITH_GIL = ctypes.PYFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)
_BRIEF = 400_000  # multiply-adds: about a tenth of a millisecond
_LONG = 1e9  # for which Ctrl-C would have to wait a quarter of a second
_loaded: dict[tuple, Any] = {}
_loading = threading.Lock()

ORDER = "order"
# Each order includes those before it. Inner sub-steps need only the gradient.
GRADIENT, VALUE, WEIGHTS = range(3)
INVERSE = -1
"""Asks a change of variables to go the other way."""

compiled: list[str] = []
"""The names of the routines that this process compiled, as opposed to loaded from disk."""


def loop(function: Callable, *, reorder: bool = False, may_allocate: bool = False) -> Callable:
    """Jit a function for other compiled code. Only with `reorder` may its sums be regrouped.

    It is inlined, so that loops around it vectorise: a call would also copy seven words an array.
    Take a matrix's rows by index: a loop over a row that an iterator gave does not vectorise.
    """
    return numba.njit(
        function,
        error_model="numpy",
        fastmath={"contract", "reassoc", "nsz"} if reorder else {"contract"},
        forceinline=True,
        pipeline_class=Inlined,
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
        **reference_counts(may_allocate),
    )


def summing(function: Callable) -> Callable:
    """Jit a function whose sums vectorise."""
    return loop(function, reorder=True)


@intrinsic
def call(typing_context: Any, handle: Any, order: Any) -> tuple:
    """Run a bound routine from compiled code."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        table = builder.inttoptr(arguments[0], ir.IntType(64).as_pointer())
        prototype = ir.FunctionType(ir.VoidType(), [table.type, ir.IntType(64)])
        function = builder.inttoptr(builder.load(table), prototype.as_pointer())
        builder.call(function, [table, arguments[1]])
        return context.get_dummy_value()

    return numba.void(numba.int64, numba.int64), generate


@intrinsic
def copy(typing_context: Any, source: Any, destination: Any) -> tuple:
    """Fill `destination` from the start of `source`. A loop would be far more code to optimise."""
    assert source.dtype == destination.dtype and source.layout == destination.layout == "C"

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first, second = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args, arguments, strict=True)
        )
        raw_memmove(builder, second.data, first.data, second.nitems, second.itemsize)
        return context.get_dummy_value()

    return numba.void(source, destination), generate


@intrinsic
def number_at(typing_context: Any, address: Any, kind: Any) -> tuple:
    """The number of a NumPy type, such as `np.int64`, at any address."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = context.get_data_type(signature.return_type).as_pointer()
        return builder.load(builder.inttoptr(arguments[0], place), align=1)

    return kind.instance_type(numba.int64, kind), generate


@intrinsic
def uniform(typing_context: Any, function: Any, state: Any) -> tuple:
    """The next number in [0, 1) of the NumPy generator that has these `generator_addresses`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        prototype = ir.FunctionType(ir.DoubleType(), [ir.IntType(64)])
        return builder.call(builder.inttoptr(arguments[0], prototype.as_pointer()), arguments[1:])

    return numba.float64(numba.int64, numba.int64), generate


def generator_addresses(rng: np.random.Generator) -> np.ndarray:
    native: Any = rng.bit_generator.ctypes
    function = ctypes.cast(native.next_double, ctypes.c_void_p).value
    return np.array([function, native.state_address], dtype=np.int64)


@cache
def source_digest(*files: str) -> str:
    """Hash the given source files, this folder and the compilers' versions, for a cache key."""
    versions = (package.__version__ for package in (numba, pymc, pytensor, scipy))
    digest = hashlib.sha256(" ".join(versions).encode())
    for path in [
        *sorted(Path(__file__).parent.glob("*.py")),
        *map(Path, [tables.__file__, *files]),
    ]:
        digest.update(path.read_bytes())
    return digest.hexdigest()


class Routine:
    """A compiled function bound to its arrays, which it keeps alive.

    `name` and `key` identify the code in the disk cache. `build` returns the jitted function, and
    runs only when the cache has no entry, so a warm start builds and rewrites no graph.
    """

    parts: tuple
    """Whatever else must live as long as it does."""

    def __init__(
        self, name: str, key: str, build: Callable[[], Callable], arguments: Sequence[Any]
    ) -> None:
        self._arguments, self.parts = arguments, ()
        kind, table = [name, key], [0]
        _tabulate(arguments, kind, table)
        if (code := _loaded.get(known := tuple(kind))) is None:
            with _loading:
                if known not in _loaded:
                    _loaded[known] = _load(name, key, build, arguments)
            code = _loaded[known]
        self._address = table[0] = code.address
        self._table = np.array(table, dtype=np.int64)
        self.handle = address_of(self._table)

    def __call__(self, order: int = VALUE, work: float = np.inf) -> None:
        """Run. With little `work`, keep the GIL: handing it over and back would take longer."""
        (_PROTOTYPE if work > _BRIEF else _PROTOTYPE_WITH_GIL)(self._address)(self.handle, order)


def is_loading() -> bool:
    return _loading.locked()


def _tabulate(arguments: Sequence[Any], kind: list, table: list[int]) -> None:
    """Add each array's type to `kind`, and its address and shape to `table`."""
    for argument in arguments:
        if isinstance(argument, tuple):
            _tabulate(argument, kind, table)
        elif argument is not ORDER:
            if not argument.flags.c_contiguous:
                raise TypeError("A routine was given an array that is not contiguous.")
            kind += argument.ndim, argument.dtype.num
            table.append(address_of(argument))
            table += argument.shape


def _numba_type(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return numba.types.BaseTuple.from_types([*map(_numba_type, argument)], type(argument))
    if argument is ORDER:
        return numba.int64
    return numba.types.Array(numba.from_dtype(argument.dtype), argument.ndim, "C")


def _described(argument: Any) -> str:
    if isinstance(argument, tuple | list):
        return f"{getattr(argument, '_fields', '')}({', '.join(map(_described, argument))})"
    return str(_numba_type(argument))


def bind(function: Callable, *arguments: Any) -> Routine:
    """Bind a jitted function of this package."""
    return Routine(function.__name__, _key_of(function), lambda: function, arguments)


@cache
def _key_of(function: Any) -> str:
    """From the files of all the jitted functions that it can call by name."""
    visible = [x.py_func for x in function.py_func.__globals__.values() if is_jitted(x)]
    return source_digest(*sorted({x.__code__.co_filename for x in [function.py_func, *visible]}))


@loop
def _call_each(order: int, handles: np.ndarray) -> None:
    for handle in handles:
        call(handle, order)


def in_order(routines: Sequence[Routine | Callback]) -> Routine:
    """One routine that runs several."""
    routine = bind(_call_each, ORDER, np.array([part.handle for part in routines], dtype=np.int64))
    routine.parts = tuple(routines)
    return routine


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

    def watch(self, routine: Routine, work: float) -> None:
        """Run a routine that heeds the flag; if long, aside, as compiled code hides Ctrl-C."""
        if work < _LONG:
            routine(work=work)
        else:
            with ThreadPoolExecutor(1) as aside:
                try:
                    running = aside.submit(routine)
                    while wait([running], timeout=0.1).not_done:
                        pass
                except KeyboardInterrupt as interrupt:
                    self.set(interrupt)
        self.check()


class Callback:
    """A Python function of the order, behind a handle for compiled code."""

    def __init__(self, function: Callable[[int], Any], halt: Halt) -> None:
        def guarded(table: int, order: int) -> None:
            try:
                function(order)
            except BaseException as error:  # it cannot cross the compiled caller
                halt.set(error)

        self._function = _PROTOTYPE(guarded)
        self._table = np.array([ctypes.cast(self._function, ctypes.c_void_p).value], np.int64)
        self.handle: int = self._table.ctypes.data


def in_parallel(routines: Sequence[Routine], helpers: Executor, halt: Halt) -> Callback:
    """Independent routines, shared out among threads."""
    return Callback(lambda order: list(helpers.map(lambda x: x(order), routines)), halt)


def _load(name: str, key: str, build: Callable[[], Callable], arguments: Sequence[Any]) -> Any:
    @cache
    def build_once() -> Callable:
        compiled.append(name)
        return build()

    entry = define(
        f"def biwls_{name}(table, order): run(table, order)",
        f"biwls_{name}",
        {"run": tables.table_caller(build_once, tuple(map(_numba_type, arguments)))},
        key=hashlib.sha256(f"{key} {_described(arguments)}".encode()).hexdigest(),
    )
    return numba.cfunc(_SIGNATURE, cache=pytensor.config.numba__cache)(entry)
