"""Columns of a table as arrays."""

import numpy as np
import pandas as pd


def standardise(values) -> np.ndarray:
    """Each column with mean 0 and sd 1; missing values stay missing."""
    values = np.asarray(values, dtype=float)
    return (values - np.nanmean(values, axis=0)) / np.nanstd(values, axis=0)


def dummies(table: pd.DataFrame) -> np.ndarray:
    """The columns of a table, with treatment contrasts for its text columns."""
    return pd.get_dummies(table, drop_first=True).to_numpy(dtype=float)


def indicator(condition: pd.Series) -> np.ndarray:
    """1 where the condition holds, otherwise 0."""
    return condition.to_numpy(dtype=int)
