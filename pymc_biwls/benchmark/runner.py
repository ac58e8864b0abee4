"""Run samplers side by side on one model."""

import importlib.util
import logging
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pymc_biwls.bambi_models import pymc_model
from pymc_biwls.benchmark.measures import diagnostics, disagreement, flattened
from pymc_biwls.benchmark.samplers import (
    NUTS_SAMPLERS,
    PACKAGES,
    SAMPLERS,
    NotApplicable,
    Outcome,
    Settings,
)
from pymc_biwls.posterior import one_blas_thread
from pymc_biwls.recognize.memory import forget

DEFAULT_SAMPLERS = tuple(name for name in SAMPLERS if name not in ("numpyro-dense", "polya-gamma"))
CONVERGED_BELOW = 1.05


def require(packages: Iterable[str]) -> None:
    if missing := sorted({name for name in packages if importlib.util.find_spec(name) is None}):
        raise ModuleNotFoundError(
            f"The benchmark needs {', '.join(missing)}. In a clone of the project, install its "
            'extra: pip install ".[benchmark]", or ".[peers]" for the other peers too.'
        )


def compare(
    model: Any = None,
    samplers: Sequence[str] = DEFAULT_SAMPLERS,
    *,
    seeds: Sequence[int] = (1, 2, 3),
    draws: int = 1000,
    chains: int = 2,
    cores: int = 2,
    cap: float = 60.0,
    repeat_under: float = np.inf,
    centred: pm.Model | None = None,
    on_run: Callable[[str], None] = lambda name: None,
) -> pd.DataFrame:
    """Run several samplers on a model, one after another, with their compile caches warm.

    Parameters
    ----------
    model : pymc.Model or bambi.Model, optional
        The model in context by default.
    samplers : list of str
        Any of "sample", "biwls", "gamerman", "metropolis", "metropolis-block", "nuts", "nutpie",
        "nutpie-low-rank" and, for plain logistic models, "numpyro-dense" and "polya-gamma".
    seeds, draws, chains, cores
        One run is made for each seed.
    cap : float
        Seconds of sampling after which a peer is stopped.
    repeat_under : float
        A sampler whose run takes longer than this many seconds gets no further seeds.
    centred : Model, optional
        The same model in another parametrisation, which nutpie also gets.
    on_run : callable
        Called with each sampler's name before it runs.

    Returns
    -------
    DataFrame
        One row for each run. `status` is "ok", "not converged" or "capped"; a capped run's ESS per
        second is an upper bound. `disagreement` is the largest difference from the converged NUTS
        runs in a mean, variance or tail, in Monte Carlo errors.
    """
    model, settings = pymc_model(model), Settings(draws, chains, cores, cap)
    if unknown := set(samplers) - set(SAMPLERS):
        raise ValueError(f"Unknown samplers {sorted(unknown)}: choose from {list(SAMPLERS)}.")
    require(PACKAGES[name] for name in samplers if name in PACKAGES)
    entries = [(name, name, model) for name in samplers]
    if centred is not None:
        entries += [(f"{name} (centred)", name, centred) for name in samplers if "nutpie" in name]

    rows: list[dict] = []
    kept: list[Any] = []
    for label, name, version in entries:
        on_run(label)
        for row, posterior in _runs(name, version, settings, seeds, repeat_under):
            rows.append({"sampler": label, **row})
            kept.append(posterior if version is model else None)
    references = [
        number
        for number, row in enumerate(rows)
        if row["sampler"] in NUTS_SAMPLERS and row["status"] == "ok"
    ]
    for number, (row, posterior) in enumerate(zip(rows, kept, strict=True)):
        others = [kept[other] for other in references if other != number]
        is_comparable = posterior is not None and others
        row["disagreement"] = (
            disagreement(posterior, np.concatenate(others)) if is_comparable else np.nan
        )
    return pd.DataFrame(rows)


def _runs(
    name: str, model: pm.Model, settings: Settings, seeds: Sequence[int], repeat_under: float
) -> Iterator[tuple[dict, np.ndarray | None]]:
    try:
        run_once(name, model, settings._replace(draws=10, cap=0.2), 0)  # warms the caches
    except NotApplicable:
        return
    total = settings.draws * settings.chains
    for seed in seeds:
        began = time.perf_counter()
        posterior, seconds, accept = run_once(name, model, settings, seed)
        whole = time.perf_counter() - began
        row: dict = {"seed": seed, "status": "capped", "accept": accept}
        draws, ess = None, total * np.log10(total)  # the most that ArviZ's estimate can be
        if posterior is not None:
            row |= diagnostics(draws := flattened(posterior))
            ess = min(row["bulk_ess"], row["tail_ess"])
            row["status"] = "ok" if row["r_hat"] < CONVERGED_BELOW else "not converged"
            row["ess_per_draw"] = ess / total
        row |= {"sampling_seconds": seconds, "whole_seconds": whole}
        yield row | {"sampling_ess_per_s": ess / seconds, "whole_ess_per_s": ess / whole}, draws
        if posterior is None or whole > repeat_under:
            return


def run_once(name: str, model: pm.Model, settings: Settings, seed: int) -> Outcome:
    """Under the same limit for every sampler: one BLAS thread to a chain."""
    forget(model)  # each run is timed as a first fit
    with silence(), one_blas_thread():
        return SAMPLERS[name](model, settings, seed)


@contextmanager
def silence() -> Iterator[None]:
    """The table reports convergence, so the samplers need not."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
