"""Data in chunks give the posterior that they give in memory."""

import os
import sys
import tracemalloc

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from distributed import Client

from pymc_biwls import InvalidDataError, UnsupportedModelError, sample
from pymc_biwls.benchmark.beyond_memory import measure
from pymc_biwls.chunked import pilot, posterior, queue
from pymc_biwls.chunked.pieces import Piece
from pymc_biwls.chunked.reading import Reader
from pymc_biwls.geometry import bounded_rows
from pymc_biwls.mcmc import row_sample
from tests.checks import (
    WrongExpectation,
    assert_distribution,
    assert_same_posterior,
    exact_summary,
    through_sample,
)

ROWS = 30_000
UNEVEN = (1, 0, 9000, 7, 0, 14_992, 6000)
_rng = np.random.default_rng(0)
X = np.column_stack([np.ones(ROWS), _rng.standard_normal((ROWS, 2)), np.arange(ROWS) >= ROWS - 30])
ETA = X @ [-0.5, 0.5, -0.3, 1]
GROUP = np.sort(_rng.choice(6, ROWS, p=[0.5, 0.3, 0.1, 0.07, 0.0295, 0.0005]))
LATENT = ETA + _rng.logistic(size=ROWS)
BINARY = {"x": X, "outcome": LATENT > 0}


def linear(x):
    return x @ pm.Normal("beta", 0, 2, shape=4)


def logistic(x, outcome):
    pm.Bernoulli("y", logit_p=linear(x), observed=outcome)


def grouped(x, outcome, group):
    effects = pm.Normal("effects", 0, pm.HalfNormal("scale"), shape=6)
    pm.Poisson("y", pt.exp(linear(x) + effects[group]), observed=outcome)


def normal(x, outcome):
    pm.Normal("y", linear(x), pm.HalfNormal("sigma", 3), observed=outcome)


def ordinal(x, outcome):
    cuts = pm.Normal("cuts", [-1, 1], transform=pm.distributions.transforms.ordered)
    eta = x[:, 1:] @ pm.Normal("beta", 0, 2, shape=3)
    pm.OrderedLogistic("y", eta, cuts, observed=outcome)


def hurdle(x, outcome):
    psi = pt.sigmoid(x[:, :2] @ pm.Normal("gamma", shape=2))
    pm.HurdleLogNormal("y", psi, linear(x), pm.HalfNormal("sigma", 3), observed=outcome)


CASES = {
    logistic: BINARY,
    grouped: {"x": X, "outcome": _rng.poisson(np.exp(ETA + 0.2 * GROUP)), "group": GROUP},
    normal: {"x": X, "outcome": LATENT},
    ordinal: {"x": X, "outcome": np.digitize(LATENT, [-1, 1])},
    hurdle: {"x": X, "outcome": np.exp(LATENT) * (_rng.random(ROWS) < 0.6)},
}


def model_of(build, data, rows=3):
    with pm.Model() as model:
        build(**{name: pm.Data(name, values[:rows]) for name, values in data.items()})
    return model


def chunked(data, lengths=UNEVEN):
    return {name: da.from_array(x, (lengths, *x.shape[1:])) for name, x in data.items()}


def assert_as_in_memory(build, data):
    ours = through_sample(model_of(build, CASES[build]), data=data).posterior
    theirs = through_sample(model_of(build, CASES[build], None), var_names=list(ours)).posterior
    for name in ours:
        assert_same_posterior(ours[name], theirs[name])
    return ours


@pytest.fixture(autouse=True)
def small_pilot(monkeypatch):
    monkeypatch.setattr(pilot, "_ROWS", 2000)


@pytest.mark.parametrize("build", CASES)
def test_the_posterior_is_that_in_memory(build):
    assert assert_as_in_memory(build, chunked(CASES[build])).attrs["passes"] <= 6


def test_frames_from_parquet_beside_arrays_that_are_cut_otherwise(tmp_path):
    data = CASES[grouped]
    table = pd.DataFrame(X, columns=list("abcd")).astype({"d": bool}).assign(group=GROUP)
    dd.from_pandas(table, npartitions=3).to_parquet(tmp_path)
    frame = dd.read_parquet(tmp_path)
    outcome = da.from_array(data["outcome"], 11_000)
    assert_as_in_memory(
        grouped, {"x": frame[list("abcd")], "group": frame.group, "outcome": outcome}
    )


def test_two_workers_give_the_same_draws_though_one_is_killed(tmp_path):
    model, marker = model_of(logistic, BINARY), tmp_path / "reads"
    expected = assert_as_in_memory(logistic, chunked(BINARY))

    def fatal_in_the_second_pass(block):
        if len(block) == UNEVEN[-1]:
            marker.write_text(reads := marker.read_text() + "x")
            if len(reads) == 2:
                os._exit(1)
        return block

    marker.touch()
    data = chunked(BINARY)
    data["x"] = data["x"].map_blocks(fatal_in_the_second_pass, meta=X[:0])
    with Client(n_workers=2, threads_per_worker=1, dashboard_address=None):
        found = through_sample(model, data=data, progressbar=True).posterior
    assert len(marker.read_text()) > found.attrs["passes"]
    xr.testing.assert_equal(found.dataset, expected.dataset)


def skewed_fit():
    """On eight rows that all stay light, with some points beyond the radius."""
    data = {"x": np.linspace(0.2, 2, 8), "outcome": np.array([1, 0, 1, 1, 1, 1, 1, 1])}
    model = model_of(
        lambda x, outcome: pm.Bernoulli("y", logit_p=pm.Normal("b") * x, observed=outcome), data
    )
    found = through_sample(model, 4000, data=chunked(data, (5, 3))).posterior
    b = np.linspace(-5, 8, 1301)
    height = -np.logaddexp(0, np.outer(b, data["x"] * (1 - 2 * data["outcome"]))).sum(axis=1)
    assert_distribution(found["b"], *exact_summary(b, height - b**2 / 2))
    return found.attrs["passes"]


def test_drawn_rows_far_proposals_and_refills_keep_the_draws_exact(monkeypatch, caplog):
    monkeypatch.setattr(bounded_rows, "_HEAVY", 1000.0)
    monkeypatch.setattr(bounded_rows, "_SPARE_SDS", 1.6)
    monkeypatch.setattr(posterior, "MOST_REPEATS", 0.2)
    with caplog.at_level("INFO", "pymc"):
        skewed_fit()
    assert "fetch more rows" in caplog.text and "judge a far proposal" in caplog.text

    take_next = row_sample._take_next

    def with_no_move(whole, sample):
        take_next(whole, sample)
        sample.inputs[1:3] = 0

    monkeypatch.setattr(row_sample, "_take_next", with_no_move)
    with pytest.raises(WrongExpectation):
        skewed_fit()


def test_data_that_change_between_passes_are_an_error(monkeypatch):
    monkeypatch.setattr(posterior, "shuffled", lambda *arguments: queue.shuffled(*arguments)[:0])
    data = chunked(BINARY)
    data["x"] = data["x"].map_blocks(lambda x: x * (1 + 1e-6 * np.random.default_rng().random()))
    with pytest.raises(InvalidDataError, match="changed from one pass to the next"):
        through_sample(model_of(logistic, BINARY), data=data)


def test_the_result_has_no_rows_and_the_model_keeps_its_own():
    with pm.Model(coords={"row": list("abc"), "term": list("abcd")}) as model:
        x, y = pm.Data("x", X[:3], dims=("row", "term")), pm.Data("outcome", [0, 1, 0], dims="row")
        beta = pm.Normal("beta", 0, pm.Data("spread", 2.0), dims="term")
        pm.Deterministic("odds", pt.exp(beta), dims="term")
        pm.Bernoulli(
            "y", pm.Deterministic("p", pt.sigmoid(x @ beta), dims="row"), observed=y, dims="row"
        )
    idata = sample(50, model=model, data=chunked(BINARY), quiet=True)
    assert set(idata.children) == {"posterior", "sample_stats", "constant_data"}
    assert set(idata.posterior.data_vars) == {"beta", "odds"}
    assert list(idata.constant_data.variables) == ["spread"]
    assert len(x.get_value()) == 3
    for options in [{"var_names": ["p"]}, {"idata_kwargs": {"log_likelihood": True}}]:
        with pytest.raises(ValueError, match="for each row"):
            through_sample(model, data=chunked(BINARY), **options)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("x", np.nan, "nan in row 12345"),
        ("outcome", -1, "zero probability in row 12345"),
        ("outcome", 0.5, "0.5 in row 12345"),
        ("outcome", np.nan, "missing in row 12345"),
        ("group", 6, "Row 12345 .* out of bounds"),
    ],
)
def test_a_bad_row_is_named_by_its_number_in_the_whole(name, value, message):
    data = CASES[grouped] | {name: CASES[grouped][name].astype(float)}
    data[name][12345] = value
    with pytest.raises(InvalidDataError, match=message):
        through_sample(model_of(grouped, CASES[grouped]), data=chunked(data))


def readable_once(block, block_id=None):
    assert block_id[0] == 0, "a pass began"
    return block


REFUSED = {
    "ties rows together": lambda x, outcome: normal(x - x.mean(axis=0), outcome),
    "as x - x.mean.. or a lag": lambda x, outcome: normal(pt.roll(x, 1, axis=0), outcome),
    "no proven bound": lambda x, outcome: pm.Laplace("y", linear(x), 1, observed=outcome),
    "'noise' grows with the rows": lambda x, outcome: pm.Normal(
        "y", linear(x) + pm.Normal("noise", shape=x.shape[0]), observed=outcome
    ),
    "'k' is discrete": lambda x, outcome: normal(x * pm.Bernoulli("k", 0.5), outcome),
    "must be a pm.Data that data= names": lambda x, outcome: normal(x + X[:3], outcome),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused_before_any_pass(message):
    data = chunked(CASES[normal], 10_000)
    data["x"] = data["x"].map_blocks(readable_once, meta=X[:0])
    with pytest.raises(UnsupportedModelError, match=message):
        through_sample(model_of(REFUSED[message], CASES[normal]), data=data)


def test_a_tie_that_only_a_later_chunk_shows():
    def build(x, outcome):
        normal(x / pt.maximum(x[:, 1].max(), 4.5), outcome)

    data = CASES[normal] | {"x": X.clip(-3, 3)}
    data["x"][20_000, 1] = 5
    with pytest.raises(UnsupportedModelError, match="ties rows together"):
        through_sample(model_of(build, data), data=chunked(data))


def test_too_many_heavy_rows_are_refused_from_the_pilot(monkeypatch):
    monkeypatch.setattr(posterior, "_COPIES", 1e9)
    monkeypatch.setattr(posterior.Passes, "summaries", lambda *_: pytest.fail("a second pass"))
    with pytest.raises(UnsupportedModelError, match="Too many rows of 'y' are heavy"):
        through_sample(model_of(logistic, BINARY), data=chunked(BINARY))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"z": X}, "'z', which is no pm.Data"),
        ({"x": X[:, :3]}, r"shape \(4,\) in the model, and \(3,\)"),
        ({"x": X[1:]}, "'x' has 29,999, 'outcome' has 30,000"),
        ({"x": X[:0]}, "'x' have no rows"),
        ({"outcome": pd.Series(["yes"] * ROWS, name="vote")}, "not numbers in 'vote'"),
    ],
)
def test_data_that_do_not_fit_the_model(change, message):
    with pytest.raises(ValueError, match=message):
        through_sample(model_of(logistic, BINARY), data=chunked(BINARY) | change)


def test_data_are_a_dict_that_names_every_array():
    with pytest.raises(TypeError, match="must be a dict"):
        through_sample(model_of(logistic, BINARY), data=dd.from_pandas(pd.DataFrame(X)))
    with pytest.raises(UnsupportedModelError, match="It lacks 'outcome'"):
        through_sample(model_of(logistic, BINARY), data={"x": X})


def test_a_frames_columns_go_by_the_models_labels():
    with pm.Model(coords={"term": list("abcd")}) as model:
        logistic(pm.Data("x", X[:3], dims=("row", "term")), pm.Data("outcome", [0, 1, 0]))
    frame = dd.from_pandas(pd.DataFrame(X, columns=list("abcd")))
    fits = [
        through_sample(model, 20, data=BINARY | {"x": frame[list(x)]}) for x in ("abcd", "cabd")
    ]
    np.testing.assert_allclose(*(x.posterior["beta"] for x in fits))


def test_a_missing_extra(monkeypatch):
    for name in [x for x in sys.modules if x.startswith("pymc_biwls.chunked.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ModuleNotFoundError, match=r'needs Dask.* "\.\[dask\]"'):
        through_sample(model_of(logistic, BINARY), data=BINARY)


@pytest.mark.long
def test_the_benchmark_finds_its_true_coefficients():
    found = measure(2_000_000, workers=2)
    assert found["passes"] <= 10 and found["largest error, sds"] < 4.5


def test_a_piece_that_was_read_leaves_no_rows_behind():
    with pm.Model() as model:
        logistic(**{name: pm.Data(name, values[:5]) for name, values in BINARY.items()})
    reader, piece = Reader.of(model, BINARY), Piece(0, BINARY)
    reader.likelihoods(piece)
    tracemalloc.start()
    held = []
    for _ in range(4):
        reader.likelihoods(piece)
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert max(held) < X.nbytes / 2
