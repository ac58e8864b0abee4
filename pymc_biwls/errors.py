"""The errors that reading a model can raise."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import psutil

USE_NUTS = "Sample this model with pm.sample(), without step=."
_LISTED = 8


class UnsupportedModelError(ValueError):
    """The model, or a variable asked for, is not one that the step can sample."""


class InvalidDataError(ValueError):
    """The data give the model a log density that is not finite."""


class ImproperPosteriorError(UnsupportedModelError):
    """Neither the priors nor the data bound some coefficients."""


class NoFiniteStart(InvalidDataError):
    """A search had nowhere to begin. Users get an error that names the cause instead."""


def listed(names: Iterable[str]) -> str:
    """For a message, the first few of many."""
    names = list(dict.fromkeys(names))
    return ", ".join(names[:_LISTED]) + f" and {len(names) - _LISTED} more" * (len(names) > _LISTED)


def quoted(names: Iterable[str]) -> str:
    return listed(f"'{name}'" for name in names)


def check_memory(name: str, entries: int) -> None:
    """Before a design's `entries` are copied."""
    if (needed := 8 * entries) > (available := psutil.virtual_memory().available):
        raise UnsupportedModelError(
            f"The design of '{name}' needs {needed / 1e9:,.1f} GB, and "
            f"{available / 1e9:,.1f} GB are free. Use fewer rows or a sparse matrix."
        )


def too_wide(name: str, count: int, limit: int) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"'{name}' has {count:,} dense coefficients, and the limit is {limit:,}. Pass indicator "
        "columns as an index or a sparse matrix, or sample with NUTS."
    )


@contextmanager
def refusing(task: str) -> Iterator[None]:
    """Turn any failure that has no message of our own into a refusal that says what failed."""
    try:
        yield
    except UnsupportedModelError, InvalidDataError, MemoryError:
        raise
    except Exception as error:
        cause = " ".join([type(error).__name__ + ":", *str(error).strip().splitlines()[:1]])
        raise UnsupportedModelError(
            f"BIWLSMetropolis could not {task} ({cause}). {USE_NUTS}"
        ) from error
