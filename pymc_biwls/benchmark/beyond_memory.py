"""Fit lazily generated data on Dask: `python -m pymc_biwls.benchmark.beyond_memory --help`."""

import argparse
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import product
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import psutil
import pymc as pm
from distributed import Client
from scipy.special import expit

from pymc_biwls.benchmark.regressions import PRIOR_SD
from pymc_biwls.sampling import sample

_COLUMNS, _CHUNK_ROWS = 20, 250_000
_TRUTH = np.linspace(-0.5, 0.5, _COLUMNS)
_POLL_SECONDS = 0.2


def _lazy_data(rows: int) -> dict[str, Any]:
    rng = da.random.default_rng(0)
    x = rng.standard_normal((rows, _COLUMNS), chunks=(_CHUNK_ROWS, -1))
    chances = da.blockwise(lambda blocks: expit(blocks[0] @ _TRUTH), "i", x, "ij", meta=_TRUTH)
    return {"x": x, "outcome": rng.random(rows, chunks=_CHUNK_ROWS) < chances}


@contextmanager
def _watching_memory() -> Iterator[list[int]]:
    """The resident bytes of this process and its children together, from moment to moment."""
    totals, is_over, driver = [0], threading.Event(), psutil.Process()

    def watch() -> None:
        while not is_over.wait(_POLL_SECONDS):
            with suppress(psutil.NoSuchProcess):
                totals.append(sum(x.memory_info().rss for x in [driver, *driver.children(True)]))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield totals
    finally:
        is_over.set()


def measure(rows: int, workers: int) -> dict[str, float]:
    """Of 4 × 1,000 draws of a logistic regression, on a local cluster whose caches are warm."""
    with Client(n_workers=workers, threads_per_worker=1, dashboard_address=None), pm.Model():
        x, y = pm.Data("x", np.zeros((1, _COLUMNS))), pm.Data("outcome", [0])
        pm.Bernoulli("y", logit_p=x @ pm.Normal("beta", 0, PRIOR_SD, shape=_COLUMNS), observed=y)
        sample(10, data=_lazy_data(2 * workers * _CHUNK_ROWS), quiet=True)
        with _watching_memory() as memory:
            began = time.perf_counter()
            posterior = sample(chains=4, data=_lazy_data(rows), random_seed=1, quiet=True).posterior
            seconds = time.perf_counter() - began
    draws = np.asarray(posterior["beta"]).reshape(-1, _COLUMNS)
    return {
        "design, GB": 8e-9 * rows * _COLUMNS,
        "passes": posterior.attrs["passes"],
        "seconds": seconds,
        "peak memory, GB": 1e-9 * max(memory),
        "largest error, sds": abs((draws.mean(axis=0) - _TRUTH) / draws.std(axis=0)).max(),
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[32_000_000, 320_000_000])
    parser.add_argument("--workers", nargs="+", type=int, default=[1, 2])
    options = parser.parse_args(arguments)
    runs = {run: measure(*run) for run in product(options.rows, options.workers)}
    print(pd.DataFrame(runs).T.rename_axis(["rows", "workers"]).round(2).to_string())


if __name__ == "__main__":
    main()
