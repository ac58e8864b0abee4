"""Ordered and unordered categories, and item response."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

from pymc_biwls.benchmark.data import load

from .columns import dummies, indicator, standardise


def housing_ordinal():
    """Proportional odds regression (MASS::housing, one row for each tenant)."""
    data = load("MASS", "housing")
    data = data.loc[data.index.repeat(data["Freq"])]
    X = dummies(data[["Infl", "Type", "Cont"]])
    y = data["Sat"].map({"Low": 0, "Medium": 1, "High": 2}).to_numpy()
    with pm.Model() as model:
        cutpoints = pm.Normal(
            "cutpoints", [-1, 1], 1.5, transform=pm.distributions.transforms.ordered
        )
        b = pm.Normal("b", 0, 1, shape=X.shape[1])
        pm.OrderedLogistic("satisfaction", X @ b, cutpoints, compute_p=False, observed=y)
    return model


def work_categorical():
    """Multinomial logit with a reference category (carData::Womenlf)."""
    data = load("carData", "Womenlf")
    y, _ = pd.factorize(data["partic"])
    X = np.column_stack([standardise(data["hincome"]), data["children"] == "present"])
    with pm.Model() as model:
        a = pm.Normal("a", 0, 2, shape=2)
        b = pm.Normal("b", 0, 2, shape=(2, 2))
        scores = pt.concatenate([pt.zeros((len(X), 1)), a + X @ b], axis=1)
        pm.Categorical("work", p=pm.math.softmax(scores, axis=1), observed=y)
    return model


def travel_conditional_logit():
    """Conditional logit with attributes that vary by alternative (AER::TravelMode)."""
    data = load("AER", "TravelMode")
    cost = standardise(data["gcost"]).reshape(-1, 4)
    wait = standardise(data["wait"]).reshape(-1, 4)
    chosen = indicator(data["choice"] == "yes").reshape(-1, 4).argmax(axis=1)
    with pm.Model() as model:
        constant = pm.Normal("constant", 0, 5, shape=3)
        b_cost = pm.Normal("b_cost", 0, 2)
        b_wait = pm.Normal("b_wait", 0, 2)
        utility = pt.concatenate([constant, [0.0]]) + b_cost * cost + b_wait * wait
        pm.Categorical("mode", logit_p=utility, observed=chosen)
    return model


def aggression_item_response():
    """Two-parameter logistic item response model (lme4::VerbAgg, first 100 people)."""
    data = load("lme4", "VerbAgg").query("id <= 100")
    person, people = pd.factorize(data["id"])
    item, items = pd.factorize(data["item"])
    with pm.Model(coords={"person": people, "item": items}) as model:
        trait = pm.Normal("trait", 0, 1, dims="person")
        spread = pm.HalfNormal("spread", 2)
        difficulty = pm.Normal("difficulty", 0, spread, dims="item")
        discrimination = pm.LogNormal("discrimination", 0, 0.5, dims="item")
        eta = discrimination[item] * (trait[person] - difficulty[item])
        pm.Bernoulli("answer", logit_p=eta, observed=indicator(data["r2"] == "Y"))
    return model
