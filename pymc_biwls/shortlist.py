"""Choose the few parameters that PyMC's convergence checks need to see.

R-hat and ESS take milliseconds for each parameter, which is longer than its draws took.
"""

from collections.abc import Sequence

import numpy as np
from xarray import DataArray, Dataset, DataTree

_KEPT = 6
_STRETCHES = 10  # of each chain, each far longer than an acceptable autocorrelation
_SPARING = 16  # a median needs only one draw in so many
_CHUNK = 2**20  # numbers


def with_least_settled(idata: DataTree, names: Sequence[str]) -> DataTree:
    """The sample stats, and those elements of some variables whose draws are least alike."""
    posterior = idata["posterior"]
    names = [name for name in names if name in posterior and posterior[name].size]
    if not names or posterior.sizes["draw"] < _STRETCHES:
        return idata
    parts = []
    for name in names:
        draws = np.asarray(posterior[name]).reshape(*posterior[name].shape[:2], -1)
        width = max(1, _CHUNK // draws[..., 0].size)
        parts += [_worst(draws[..., k : k + width]) for k in range(0, draws.shape[2], width)]
    worst = DataArray(_worst(np.dstack(parts)), dims=["chain", "draw", "parameter"])
    groups = {"posterior": Dataset({names[0]: worst}), "sample_stats": idata["sample_stats"]}
    return DataTree.from_dict(groups)


def _worst(draws: np.ndarray) -> np.ndarray:
    """By how the share above the median varies among stretches, in level and then in spread."""
    chains, length, width = draws.shape
    if width <= _KEPT:
        return draws
    x, scores = draws[:, length % _STRETCHES :].reshape(-1, width), np.zeros(width)
    for _ in range(2):
        x = x - np.median(x[::_SPARING], axis=0)
        shares = (x > 0).reshape(chains * _STRETCHES, -1, width).mean(axis=1)
        scores, x = np.maximum(scores, shares.var(axis=0)), abs(x)
    return draws[..., np.argsort(-scores)[:_KEPT]]
