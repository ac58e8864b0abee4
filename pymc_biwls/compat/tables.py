"""Call a jitted function with arrays that are made from a table of addresses and shapes."""

from collections.abc import Callable
from itertools import count
from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

_WORD = ir.IntType(64)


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
