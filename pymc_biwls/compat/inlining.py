"""Have Numba leave a function as LLVM code, for the routine that inlines it to optimise.

Numba would optimise it, and make machine code of it, once more for each level of its callers.
"""

from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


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
