"""Have Numba leave a function as LLVM code, for the routine that inlines it to optimise.

Numba would optimise it, and make machine code of it, once more for each level of its callers.
"""

from collections.abc import Callable
from itertools import count
from typing import Any

import numba
from llvmlite import ir
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

_WORD = ir.IntType(64)


class _NoEngine:
    def __init__(self, codegen: Any) -> None:
        self._codegen = codegen

    def __getattr__(self, name: str) -> Any:
        return getattr(self._codegen, name)

    def set_env(self, name: str, environment: Any) -> None:
        """Only machine code has a place for it, and only code with Python objects reads it."""


class _ForLinking(JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0


class Inlined(Compiler):
    """A `pipeline_class` for functions that Python never calls."""

    def compile_extra(self, function: Any) -> Any:
        codegen = _NoEngine(self.state.targetctx.codegen())
        self.state.library = _ForLinking(codegen, function.__qualname__)
        return super().compile_extra(function)


def table_caller(build: Callable[[], Any], kinds: tuple) -> Any:
    """For compiled code: a function of a table and an order, which calls what `build` returns.

    `kinds` are the Numba types of its arguments. An integer is the order. Each array, however deep
    in tuples, has its address and shape in the table, from the second word on. To say the same in
    Python would take Numba as long to compile as a short routine does.
    """

    @intrinsic
    def run(typing_context: Any, table: Any, order: Any) -> tuple:
        (function := build()).compile(kinds)
        code = function.overloads[kinds]

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            places = (builder.gep(arguments[0], [_WORD(k)]) for k in count(1))
            words = map(builder.load, places)

            def unpacked(kind: Any) -> Any:
                if isinstance(kind, numba.types.BaseTuple):
                    return context.make_tuple(builder, kind, [*map(unpacked, kind)])
                if not isinstance(kind, numba.types.Array):
                    return arguments[1]
                array = context.make_array(kind)(context, builder)
                data = builder.inttoptr(next(words), array.data.type)
                shape = [next(words) for _ in range(kind.ndim)]
                strides = [_WORD(context.get_abi_sizeof(context.get_data_type(kind.dtype)))]
                for length in shape[::-1]:
                    strides.insert(0, builder.mul(strides[0], length))
                populate_array(array, data, shape, strides[1:], strides[-1], meminfo=None)
                return array._getvalue()

            # On Intel's cores LLVM would use half the width. llvmlite's `add` takes no value.
            set.update(builder.function.attributes, ["noinline", '"prefer-vector-width"="512"'])
            context.add_linking_libs([code.library])
            context.call_internal(builder, code.fndesc, code.signature, [*map(unpacked, kinds)])
            return context.get_dummy_value()

        return numba.void(table, numba.int64), generate

    return run
