"""Fast exact sampling of PyMC regression models with Gamerman's IWLS proposal."""

from pymc_biwls.errors import ImproperPosteriorError, InvalidDataError, UnsupportedModelError
from pymc_biwls.explanation import Explanation, explain
from pymc_biwls.sampling import sample
from pymc_biwls.step import BIWLSMetropolis

__all__ = [
    "BIWLSMetropolis",
    "Explanation",
    "ImproperPosteriorError",
    "InvalidDataError",
    "UnsupportedModelError",
    "explain",
    "sample",
]
