"""Bambi's models are taken whole and unchanged."""

import bambi
import numpy as np
import pandas as pd
import pytest

from pymc_biwls import BIWLSMetropolis
from tests.checks import assert_read_exactly, families

_rng = np.random.default_rng(0)
DATA = pd.DataFrame(
    {
        "x": _rng.standard_normal(80),
        "g": np.repeat(list("abcdefgh"), 10),
        "binary": _rng.integers(0, 2, 80),
        "count": _rng.poisson(2, 80),
        "share": _rng.beta(3, 3, 80),
        "grade": pd.Categorical(_rng.integers(0, 4, 80), ordered=True),
    }
)


@pytest.mark.filterwarnings("ignore:The intercept is omitted")
@pytest.mark.parametrize(
    ("formula", "family", "link", "expected"),
    [
        ("binary ~ x + (x|g)", "bernoulli", "logit", "Bernoulli"),
        ("binary ~ x + g", "bernoulli", "probit", "Bernoulli"),
        ("binary ~ x", "bernoulli", "cloglog", "Bernoulli"),
        ("count ~ x + offset(share)", "negativebinomial", "log", "NegativeBinomial"),
        ("share ~ bs(x, df=4)", "gaussian", "identity", "Normal"),
        ("share ~ x", "gamma", "log", "Gamma"),
        ("share ~ x", "beta", "logit", "Beta"),
        ("grade ~ x", "categorical", "softmax", "Categorical"),
        ("grade ~ x", "cumulative", "logit", "Ordinal"),
    ],
)
def test_read_exactly(formula, family, link, expected):
    model = bambi.Model(formula, DATA, family=family, link=link)
    model.build()
    sampler = assert_read_exactly(model.backend.model, spread=0.2)
    assert families(sampler) == [(expected, link)]
    assert not sampler.coordinates.given


def test_fit_and_predict():
    model = bambi.Model("binary ~ x + (1|g)", DATA, family="bernoulli")
    model.build()
    idata = model.fit(step=BIWLSMetropolis(model=model.backend.model), draws=300, random_seed=1)
    model.predict(idata)
    assert idata.posterior["p"].mean() == pytest.approx(DATA["binary"].mean(), abs=0.03)
    assert "substeps" in idata.sample_stats
