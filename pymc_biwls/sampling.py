"""Whole chains in compiled code: a drop-in for `pm.sample`."""

import logging
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import pymc as pm
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from xarray import DataTree

from pymc_biwls import compat
from pymc_biwls.bambi_models import is_bambi, is_from_bambi, pymc_model, recorded_names
from pymc_biwls.chain import Chain, common_warm_up, stuck_message
from pymc_biwls.errors import quoted
from pymc_biwls.heartbeat import log
from pymc_biwls.native.routine import Halt
from pymc_biwls.posterior import Options, PointType, Posterior, Proposal, one_blas_thread
from pymc_biwls.results import ChainRecord, Results, keeping_the_draws
from pymc_biwls.shortlist import with_least_settled
from pymc_biwls.step import BIWLSMetropolis

Beginning = tuple[PointType, np.random.Generator]

_GRACE = 0.4  # seconds for which Ctrl-C waits for a chain that is inside a library's long call
_CENTRED_INTERCEPT = (
    "This is the PyMC model inside a Bambi model, whose intercept belongs to centred predictors: "
    "Bambi's predict would misread the draws. Pass the Bambi model itself as model=."
)


def sample(
    draws: int = 1000,
    *,
    tune: int | None = None,
    chains: int | None = None,
    cores: int | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
    quiet: bool = False,
    var_names: Sequence[str] | None = None,
    initvals: Mapping | Sequence[Mapping | None] | None = None,
    discard_tuned_samples: bool = True,
    compute_convergence_checks: bool = True,
    idata_kwargs: dict[str, Any] | None = None,
    proposal: Proposal = "auto",
    target_accept: float | None = None,
    model: Any = None,
    data: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> DataTree:
    """Sample a regression model as `pm.sample(step=BIWLSMetropolis())` does, without its overhead.

    Chains run in threads, and Deterministics are evaluated afterwards. Ctrl-C returns the draws so
    far. A model with variables that the step cannot take goes through `pm.sample`, and so does a
    call with an argument that only `pm.sample` has; the log says so.

    Parameters
    ----------
    draws, chains, cores, random_seed, progressbar, quiet, var_names, initvals
        As for `pm.sample`.
    discard_tuned_samples, compute_convergence_checks, idata_kwargs
        As for `pm.sample`.
    model : pymc.Model or bambi.Model, optional
        The model in context by default. For a Bambi model the result is what its `fit` returns,
        and `omit_offsets` and `include_response_params` are as for `fit`.
    data : dict, optional
        Dask arrays or frames, with a row for each observation, in place of the `pm.Data` so named.
        They are read in a few passes, and need not fit in memory.
    tune : int, optional
        The least length of the warm-up, which otherwise lasts as long as the posterior needs.
    proposal, target_accept
        As for `BIWLSMetropolis`.

    Returns
    -------
    DataTree
        With the groups, coordinates and dimensions that `pm.sample` gives.
    """
    counts = {"tune": tune, "chains": chains, "cores": cores}
    for name, value in {"draws": draws, **counts}.items():
        if value is not None and value < (least := int(name != "tune")):
            raise ValueError(f"{name} must be at least {least}, not {value}.")
    bambi_model, model = model if is_bambi(model) else None, pymc_model(model)
    if bambi_model is not None:
        var_names = var_names or recorded_names(bambi_model)
        tidying = kwargs.pop("omit_offsets", True), kwargs.pop("include_response_params", False)
    elif is_from_bambi(model):
        warnings.warn(_CENTRED_INTERCEPT, stacklevel=2)

    cores, tune = cores or compat.default_cores(), tune or 0
    chains, starts, progressbar = chains or max(2, cores), None, progressbar and not quiet
    if initvals is not None:
        starts = compat.make_initial_point_fns_per_chain(
            model=model, overrides=initvals, jitter_rvs=set(), chains=chains
        )
    with _silenced(quiet):
        if data is not None:
            from pymc_biwls.chunked.posterior import ChunkedPosterior, Demand

            refused = [*kwargs, *["initvals"] * bool(starts), *["proposal"] * (proposal != "auto")]
            if refused:
                raise ValueError(f"{quoted(refused)} cannot be given with data=.")
            if bambi_model is not None:
                raise ValueError("A Bambi model cannot take data=. Write it in PyMC, with pm.Data.")
            demand = Demand(chains, tune + draws, compat.get_random_generator(random_seed))
            options: Any = Options(target_accept=target_accept)
            posterior: Posterior = ChunkedPosterior(model, options, data, demand, progressbar)
        else:
            options = {"proposal": proposal, "target_accept": target_accept, "model": model}
            step = BIWLSMetropolis(initial_point=starts and starts[0](0), **options)
            posterior = step.posterior
        if needs := ", ".join([*posterior.coordinates.given, *(f"{x}=" for x in kwargs)]):
            log.warning(f"Sampling through pm.sample, which is slower, for the sake of {needs}.")
            idata = pm.sample(
                draws,
                step=step,
                random_seed=random_seed,
                progressbar=progressbar,
                quiet=quiet,
                var_names=var_names,
                initvals=initvals,
                discard_tuned_samples=discard_tuned_samples,
                compute_convergence_checks=compute_convergence_checks,
                idata_kwargs=idata_kwargs,
                model=model,
                **counts,
                **kwargs,
            )
        else:
            results = Results(posterior, var_names, tune, discard_tuned_samples, idata_kwargs or {})
            began = time.perf_counter() - posterior.search_seconds
            records = [results.record(draws) for _ in range(chains)]
            beginnings = list(_beginnings(posterior, starts, random_seed, chains))
            _run_chains(posterior, beginnings, records, tune, cores, progressbar)
            idata = results.to_datatree(results.arrays(records), time.perf_counter() - began)
            for accepted in np.asarray(idata["sample_stats/accepted"]):
                if message := stuck_message(accepted.sum(), len(accepted), proposal):
                    log.warning(message)
            if compute_convergence_checks:
                with keeping_the_draws("check their convergence"):
                    shortlist = with_least_settled(idata, [x.name for x in model.free_RVs])
                    findings = compat.run_convergence_checks(shortlist, model)
                    compat.log_warnings([] if quiet else findings)
    if bambi_model is not None:
        with keeping_the_draws("give them Bambi's form, so the intercept is still centred"):
            idata = compat.as_bambi_fit(bambi_model, idata, *tidying)
    return idata


def _beginnings(posterior: Posterior, starts: Any, seed: Any, chains: int) -> Iterator[Beginning]:
    """With the same use of the seed as in pm.sample, so that the interfaces start alike."""
    for number, rng in enumerate(compat.get_random_generator(seed).spawn(chains)):
        own_seed = rng.integers(2**30)
        yield starts[number](own_seed) if starts else posterior.initial_point, rng


@contextmanager
def _silenced(is_quiet: bool) -> Iterator[None]:
    """All but errors, which say that a part of the result is missing."""
    level = log.level
    log.setLevel(logging.ERROR if is_quiet else level)
    try:
        yield
    finally:
        log.setLevel(level)


def _run_chains(
    posterior: Posterior,
    beginnings: Sequence[Beginning],
    records: list[ChainRecord],
    tune: int,
    cores: int,
    shows_progress: bool,
) -> None:
    """Fill `records`, or as much of them as Ctrl-C allows."""
    halt, troubles = Halt(), set()
    columns = *Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn()
    progress = Progress(*columns, disable=not shows_progress)
    pool, helpers = ThreadPoolExecutor(cores), ThreadPoolExecutor(cores)

    def run_chain(number: int) -> None:
        record = records[number]
        task = progress.add_task(f"Chain {number}, warming up", total=record.total)
        spare = helpers if cores >= 2 * len(records) else None
        chain = Chain(posterior.for_chain(number), *beginnings[number], spare, halt)
        chain.disperse()
        for batch in chain.warm_up(tune):
            record.add(batch)
            progress.update(task, completed=record.made)
        troubles.add(chain.trouble)
        progress.update(task, description=f"Chain {number}")
        while record.made < record.total:
            record.add(chain.draw(record.total - record.made))
            progress.update(task, completed=record.made)

    with one_blas_thread(), progress if shows_progress else nullcontext():
        common_warm_up(posterior, beginnings[0][1], tune)
        running = futures = {pool.submit(run_chain, number) for number in range(len(records))}
        try:
            while running:  # the timeout lets Ctrl-C through on every platform
                done, running = wait(running, timeout=0.1, return_when=FIRST_EXCEPTION)
                for future in done:
                    future.result()
        except KeyboardInterrupt:
            log.warning("Sampling was interrupted: returning the draws so far.")
        finally:
            halt.set(KeyboardInterrupt())
            pool.shutdown(wait=False, cancel_futures=True)
            is_over = not wait([x for x in futures if not x.cancelled()], timeout=_GRACE).not_done
            for executor in (pool, helpers):
                executor.shutdown(wait=is_over)
    for trouble in filter(None, troubles):
        log.warning(trouble)
