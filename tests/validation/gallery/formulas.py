"""Bambi models, returned unbuilt."""

import bambi as bmb
import numpy as np
import pandas as pd

from pymc_biwls.benchmark.data import load

from .columns import indicator, standardise


def bambi_teeth_anova():
    """Two-way analysis of variance with an interaction (datasets::ToothGrowth)."""
    data = load("datasets", "ToothGrowth").rename(columns={"len": "length"})
    return bmb.Model("length ~ supp * dose", data, categorical="dose")


def bambi_orthodont_slopes():
    """Linear mixed model with varying intercepts and slopes (nlme::Orthodont)."""
    data = load("nlme", "Orthodont")
    data = data.assign(age=data["age"] - 11)
    return bmb.Model("distance ~ age * Sex + (age | Subject)", data)


def bambi_bacteria_logistic():
    """Logistic regression with varying intercepts (MASS::bacteria)."""
    data = load("MASS", "bacteria")
    data = data.assign(present=indicator(data["y"] == "y"))
    return bmb.Model("present ~ trt + week + (1 | ID)", data, family="bernoulli")


def bambi_poverty_ordinal():
    """Cumulative ordinal regression (carData::WVS, every fifth row)."""
    data = load("carData", "WVS").iloc[::5]
    levels = ["Too Little", "About Right", "Too Much"]
    data = data.assign(poverty=pd.Categorical(data["poverty"], levels, ordered=True))
    return bmb.Model("poverty ~ scale(age) + gender + degree + country", data, family="cumulative")


def bambi_leukaemia_censored():
    """Exponential survival regression with right censoring (MASS::gehan)."""
    data = load("MASS", "gehan").astype({"time": float})
    data = data.assign(status=np.where(data["cens"] == 1, "none", "right"))
    return bmb.Model("censored(time, status) ~ treat", data, family="exponential", link="log")


def bambi_distributional_spline():
    """Normal regression with splines for the mean and the log of the sd (MASS::mcycle)."""
    data = load("MASS", "mcycle")
    data = data.assign(accel=standardise(data["accel"]))
    formula = bmb.Formula("accel ~ bs(times, df=10)", "sigma ~ bs(times, df=5)")
    return bmb.Model(formula, data)
