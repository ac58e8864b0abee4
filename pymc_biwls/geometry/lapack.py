"""SciPy's BLAS and LAPACK for compiled code. They read each array as its transpose."""

from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.extending import get_cython_function_address, intrinsic

from pymc_biwls.native.routine import loop
from pymc_biwls.native.vector_math import add, dot

_FUNCTIONS = "blas dtrmm", "blas dtrsm", "blas dgemm", "blas dsyrk", "lapack dpotrf"
TIMES_TRIANGLE, OVER_TRIANGLE, TIMES, SQUARE, CHOLESKY = range(5)


class Library(NamedTuple):
    """Fortran takes every argument by its address. "L" means both left and lower."""

    address: np.ndarray
    L: np.ndarray
    R: np.ndarray
    N: np.ndarray
    T: np.ndarray
    order: np.ndarray
    width: np.ndarray
    status: np.ndarray
    one: np.ndarray
    zero: np.ndarray


def library(order: int) -> Library:
    """For square matrices of this order, and others of so many rows."""
    names = map(str.split, _FUNCTIONS)
    addresses = [get_cython_function_address(f"scipy.linalg.cython_{x}", y) for x, y in names]
    letters = (np.array([ord(letter)], dtype=np.uint8) for letter in "LRNT")
    integers = np.array([[order], [0], [0]], dtype=np.int32)
    return Library._make([np.array(addresses), *letters, *integers, np.ones(1), np.zeros(1)])


@intrinsic
def fortran(typing_context: Any, address: Any, arrays: Any) -> tuple:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = (builder.extract_value(arguments[1], k) for k in range(len(arrays)))
        data = [
            context.make_array(x)(context, builder, y).data
            for x, y in zip(arrays, values, strict=True)
        ]
        prototype = ir.FunctionType(ir.VoidType(), [pointer.type for pointer in data])
        builder.call(builder.inttoptr(arguments[0], prototype.as_pointer()), data)
        return context.get_dummy_value()

    return numba.void(numba.int64, arrays), generate


@loop
def by_triangle(
    f: Library,
    function: int,
    side: np.ndarray,
    form: np.ndarray,
    triangle: np.ndarray,
    x: np.ndarray,
) -> None:
    n, f.width[0] = f.order, len(x)
    fortran(f.address[function], (side, f.L, form, f.N, n, f.width, f.one, triangle, n, x, n))


@loop
def factorise(f: Library, matrix: np.ndarray) -> float:
    """In place, as LL'. Returns the log-determinant of L, which is NaN if there is none."""
    fortran(f.address[CHOLESKY], (f.L, f.order, matrix, f.order, f.status))
    total = 0.0 if f.status[0] == 0 else np.nan
    for j in range(len(matrix)):
        total += np.log(matrix[j, j])
    return total


@loop
def solve_lower(factor: np.ndarray, x: np.ndarray, shift: float) -> None:
    """By L with `shift` added to its diagonal."""
    for j in range(len(x)):
        x[j] /= factor[j, j] + shift
        add(x[j + 1 :], -x[j], factor[j, j + 1 :])


@loop
def solve_upper(factor: np.ndarray, x: np.ndarray, shift: float) -> None:
    for j in range(len(x) - 1, -1, -1):
        x[j] = (x[j] - dot(x[j + 1 :], factor[j, j + 1 :])) / (factor[j, j] + shift)
