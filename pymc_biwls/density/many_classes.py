"""The softmax as loops over its classes, which take no longer to compile for more of them.

A row's weights are diag(w) - ww'/Σw, so only w is kept: each class's expected count.
"""

from functools import partial

import numpy as np

from pymc_biwls.density.columns import BLOCK
from pymc_biwls.families.base import Family
from pymc_biwls.families.categorical import MOST_UNROLLED
from pymc_biwls.native.routine import copy, loop
from pymc_biwls.native.vector_math import add, exp_negative, log


def is_looped(family: Family, predictors: int) -> bool:
    return family.has_free_level and predictors > MOST_UNROLLED


@partial(loop, may_allocate=True)  # without which Numba returns no view
def _block(array: np.ndarray, k: int, count: int) -> np.ndarray:
    return array[k * BLOCK : k * BLOCK + count]


@loop
def _scores(count: int, work: np.ndarray, data: np.ndarray, with_value: bool) -> None:
    classes = (len(data) - 1) // BLOCK
    log_f, total = _block(work, 2 * classes, count), _block(work, 2 * classes + 1, count)
    largest, repeats, trials = log_f, _block(data, 0, count), _block(work, 0, count)
    copy(work, largest)
    for k in range(classes):
        eta = _block(work, k, count)
        for i in range(count):
            largest[i] = max(largest[i], eta[i])
    for k in range(classes):
        add(_block(work, k, count), -1.0, largest)
    total[:] = log_f[:] = 0.0
    for k in range(classes):
        eta, odds = _block(work, k, count), _block(work, classes + k, count)
        observed = _block(data, 1 + k, count)
        for i in range(count):
            odds[i] = exp_negative(eta[i])
        add(total, 1.0, odds)
        for i in range(count * with_value):
            log_f[i] += observed[i] * eta[i]
    trials[:] = 0.0  # in place of the first predictor, which is used up
    for k in range(classes):
        add(trials, 1.0, _block(data, 1 + k, count))
    for i in range(count * with_value):
        log_f[i] = repeats[i] * (log_f[i] - trials[i] * log(total[i]))
    for i in range(count):
        trials[i] /= total[i]
    for k in range(classes):
        score, observed = _block(work, classes + k, count), _block(data, 1 + k, count)
        for i in range(count):
            score[i] = repeats[i] * (observed[i] - trials[i] * score[i])


@loop
def _gradient_rows(count: int, work: np.ndarray, data: np.ndarray, weights: np.ndarray) -> None:
    _scores(count, work, data, False)


@loop
def _value_rows(count: int, work: np.ndarray, data: np.ndarray, weights: np.ndarray) -> None:
    _scores(count, work, data, True)


@loop
def _weight_rows(count: int, work: np.ndarray, data: np.ndarray, weights: np.ndarray) -> None:
    """A score is the observed count less the expected one."""
    classes = (len(data) - 1) // BLOCK
    for k in range(classes):
        score, observed = _block(work, classes + k, count), _block(data, 1 + k, count)
        weight = _block(weights, k, count)
        for i in range(count):
            weight[i] += max(data[i] * observed[i] - score[i], 0.0)


ROW_LOOPS = _gradient_rows, _value_rows, _weight_rows
