"""SciPy's CSR array, without the checks that take longer than a product of thousands of entries."""

from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse._sparsetools import csr_tocsc


class CSR(sp.csr_array):
    """It trusts entries that come with their indices, and is not to be changed once transposed."""

    def __init__(self, source: Any, shape: Any = None, **options: Any) -> None:
        if isinstance(source, tuple) and len(source) == 3 and shape and not any(options.values()):
            (self.data, *indices), self._shape, self.maxprint = source, tuple(shape), 0
            self.indices, self.indptr = (np.asarray(x, dtype=np.int64) for x in indices)
        elif type(source) is CSR and not (shape or options):
            self.__dict__ = dict(vars(source))
        else:
            super().__init__(source, shape=shape, **options)

    def _get_index_dtype(self, *arguments: Any, **options: Any) -> type:
        return np.int64

    @cached_property
    def T(self) -> CSR:
        """By rows too, so that no product has to convert it."""
        parts = np.empty(self.shape[1] + 1, np.int64), np.empty(self.nnz, np.int64)
        entries = np.empty(self.nnz, self.dtype)
        csr_tocsc(*self.shape, self.indptr, self.indices, self.data, *parts, entries)
        return CSR((entries, *parts[::-1]), self.shape[::-1])
