"""`sample` is a drop-in for `pm.sample`."""

import _thread
import multiprocessing
import threading

import numpy as np
import pymc as pm
import pytensor.sparse
import pytest
import scipy.sparse
import xarray as xr
from arviz_base import from_dict

from pymc_biwls.compat import run_convergence_checks
from pymc_biwls.results import ChainRecord
from pymc_biwls.shortlist import with_least_settled
from tests.checks import logistic_data, logistic_model, through_pm_sample, through_sample

X, Y = logistic_data()


def labelled_model():
    with pm.Model(coords={"row": range(120), "term": list("abc"), "group": list("wxyz")}) as model:
        beta = pm.Normal("beta", dims="term")
        effects = pm.Normal("effects", 0, pm.HalfNormal("tau"), dims="group")
        eta = pm.Data("X", X, dims=("row", "term")) @ beta + effects[np.arange(120) % 4]
        pm.Deterministic("ratio", beta[0] / beta[1])  # 0/0 at the initial point
        pm.Deterministic("fixed", pm.math.ones(2))
        p = pm.Deterministic("p", pm.math.sigmoid(eta), dims="row")
        pm.Bernoulli("y", p, observed=Y, dims="row")
    return model


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"var_names": ["tau", "p"]},
        {"discard_tuned_samples": False, "tune": 30},
        {"idata_kwargs": {"include_transformed": True, "log_likelihood": True}},
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_returns_the_same_tree_as_pm_sample(options, monkeypatch):
    monkeypatch.setattr("pymc_biwls.step.IDLE_WORK", 0)  # so that the draws too are the same
    model = labelled_model()
    ours, theirs = (fit(model, 50, **options) for fit in (through_sample, through_pm_sample))
    assert set(ours.children) == set(theirs.children)
    for group in theirs.children:
        xr.testing.assert_allclose(ours[group].dataset, theirs[group].dataset)
        assert set(ours[group].attrs) == set(theirs[group].attrs)
        assert dict(ours[group].dataset.dtypes) == dict(theirs[group].dataset.dtypes)


def test_deterministic_of_a_sparse_product():
    with pm.Model() as model:
        design = pytensor.sparse.as_sparse_variable(scipy.sparse.csr_matrix(X))
        eta = pm.Deterministic("eta", pytensor.sparse.dot(design, pm.Normal("beta", shape=3)))
        pm.Bernoulli("y", logit_p=eta, observed=Y)
    posterior = through_sample(model, 20).posterior
    np.testing.assert_allclose(posterior["eta"], posterior["beta"].values @ X.T)


def test_idle_cores_share_tall_data_and_change_no_draw():
    model = logistic_model(*logistic_data(rows=150_000, columns=20))
    alone, helped = (through_sample(model, 20, chains=1, cores=x).posterior["beta"] for x in (1, 2))
    np.testing.assert_array_equal(alone, helped)


def test_ctrl_c_returns_the_draws_so_far(monkeypatch):
    add, interrupted = ChainRecord.add, threading.Event()

    def add_and_interrupt(record, batch):
        add(record, batch)
        if record.made and not interrupted.is_set():
            interrupted.set()
            _thread.interrupt_main()

    monkeypatch.setattr(ChainRecord, "add", add_and_interrupt)
    before = threading.active_count()
    idata = through_sample(logistic_model(X, Y), 5_000_000, progressbar=True)
    assert 0 < idata.posterior.sizes["draw"] < 5_000_000
    assert np.isfinite(idata.posterior["beta"]).all()
    assert threading.active_count() <= before


def test_ctrl_c_in_pm_sample_leaves_no_worker():
    def interrupt(trace, draw):
        if len(trace) > 200:
            raise KeyboardInterrupt

    idata = through_pm_sample(logistic_model(X, Y), 100_000, cores=2, callback=interrupt)
    assert 0 < idata.posterior.sizes["draw"] < 100_000
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("options", [{"draws": 0}, {"chains": 0}, {"var_names": ["nothing"]}])
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        through_sample(logistic_model(X, Y), **options)


@pytest.mark.parametrize(
    ("spoil", "warning"),
    [
        (lambda x: x, None),
        (lambda x: x + [[0], [0.6]], "rhat"),
        (lambda x: x * [[1], [2.5]], "rhat"),
        (lambda x: x * [[1], [0]], "rhat"),
        (lambda x: np.repeat(x[:, :50], 20, axis=1) ** 3, "effective sample size"),
    ],
    ids=["sound", "shifted", "wider", "frozen", "slow"],
)
def test_the_convergence_checks_see_one_bad_parameter_among_thousands(spoil, warning):
    draws = np.random.default_rng(0).standard_normal((2, 1000, 40, 50))
    draws[..., 31, 7] = spoil(draws[..., 31, 7])
    with pm.Model() as model:
        pm.Normal("a"), pm.Normal("b", shape=(40, 50))
    stats = {"diverging": np.zeros((2, 1000), dtype=bool)}
    idata = from_dict({"posterior": {"a": draws[..., 0, 0], "b": draws}, "sample_stats": stats})
    found = run_convergence_checks(with_least_settled(idata, ["a", "b"]), model)
    messages = [x.message for x in found if x.kind.name == "CONVERGENCE"]
    assert any(warning in x for x in messages) if warning else not messages
