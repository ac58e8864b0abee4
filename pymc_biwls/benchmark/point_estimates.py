"""The cost of a posterior on tall data, beside that of a point estimate."""

import time
import tracemalloc
from collections.abc import Callable
from functools import partial

import numpy as np

from pymc_biwls.benchmark.regressions import PRIOR_SD, plain_regression, simulated_data
from pymc_biwls.benchmark.runner import require
from pymc_biwls.chain import Chain
from pymc_biwls.posterior import Options, Posterior
from pymc_biwls.sampling import sample

_TIMED_DRAWS = 20_000


def _seconds(function: Callable) -> float:
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def whole_calls(family: str, rows: int, columns: int, repeats: int = 3) -> dict[str, float]:
    """Median seconds for a "logistic" or "poisson" fit; for scikit-learn, on its better threads."""
    require(["sklearn", "statsmodels"])
    import statsmodels.api as sm
    from sklearn.linear_model import LogisticRegression, PoissonRegressor
    from threadpoolctl import threadpool_limits

    X, y = simulated_data(family, rows, columns)
    model, is_count = plain_regression(family, X, y), family == "poisson"
    kind = PoissonRegressor if is_count else LogisticRegression
    penalty = PRIOR_SD**-2 / (rows if is_count else 1)  # only the Poisson loss is a mean
    newton = kind(solver="newton-cholesky", fit_intercept=False, alpha=penalty)
    fits: dict[str, Callable] = {
        "sample()": partial(sample, model=model, chains=2, cores=2, quiet=True),
        "scikit-learn": partial(newton.fit, X, y),
        "one thread": threadpool_limits.wrap(1)(partial(newton.fit, X, y)),
        "statsmodels": lambda: (sm.Poisson if is_count else sm.Logit)(1.0 * y, X).fit(disp=False),
    }
    fits["sample()"]()  # fills the compile cache
    times = np.median([list(map(_seconds, fits.values())) for _ in range(repeats)], axis=0)
    found = dict(zip(fits, times.tolist(), strict=True))
    found["scikit-learn"] = min(found["scikit-learn"], found.pop("one thread"))
    return found


def draws_and_memory(family: str, rows: int, columns: int) -> dict[str, float]:
    """A draw's cost after the warm-up, and a call's peak memory over that of the design."""
    X, y = simulated_data(family, rows, columns)
    model = plain_regression(family, X, y)
    posterior = Posterior(model, Options())
    chain = Chain(posterior, posterior.initial_point, np.random.default_rng(0))
    chain.disperse()
    list(chain.warm_up())
    seconds = _seconds(partial(chain.walk.advance, _TIMED_DRAWS))
    tracemalloc.start()
    sample(model=model, chains=2, cores=2, quiet=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {"µs a draw": 1e6 * seconds / _TIMED_DRAWS, "peak memory / design": peak / X.nbytes}
