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
from pymc.initial_point import make_initial_point_fns_per_chain
from pymc.stats.convergence import log_warnings, run_convergence_checks
from pymc.util import get_random_generator
from rich.progress import MofNCompleteColumn, Progress
from xarray import DataTree

from pymc_biwls.bambi_models import is_bambi, is_from_bambi, pymc_model, recorded_names
from pymc_biwls.native.internals import as_bambi_fit, default_cores
from pymc_biwls.native.routine import Halt
from pymc_biwls.results import ChainRecord, Results, keeping_the_draws
from pymc_biwls.run import Run, stuck_message
from pymc_biwls.sampler import PointType, Proposal, Sampler, log, one_blas_thread
from pymc_biwls.step import BIWLSMetropolis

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
    tune : int, optional
        The least length of the warm-up, which otherwise lasts as long as the posterior needs.
    proposal, target_accept
        As for `BIWLSMetropolis`.

    Returns
    -------
    DataTree
        With the groups, coordinates and dimensions that `pm.sample` gives.
    """
    for name, value, least in [
        ("draws", draws, 1),
        ("tune", tune, 0),
        ("chains", chains, 1),
        ("cores", cores, 1),
    ]:
        if value is not None and value < least:
            raise ValueError(f"{name} must be at least {least}, not {value}.")
    bambi_model, model = model if is_bambi(model) else None, pymc_model(model)
    if bambi_model is not None:
        var_names = var_names or recorded_names(bambi_model)
        tidying = kwargs.pop("omit_offsets", True), kwargs.pop("include_response_params", False)
    elif is_from_bambi(model):
        warnings.warn(_CENTRED_INTERCEPT, stacklevel=2)

    shared = {"tune": tune, "chains": chains, "cores": cores}
    cores, tune = cores or default_cores(), tune or 0
    chains = chains or max(2, cores)
    starts = None
    if initvals is not None:
        starts = make_initial_point_fns_per_chain(
            model=model, overrides=initvals, jitter_rvs=set(), chains=chains
        )
    with _silenced(quiet):
        step = BIWLSMetropolis(
            proposal=proposal,
            target_accept=target_accept,
            model=model,
            initial_point=starts and starts[0](0),
        )
        sampler = step.sampler
        if needs := [*sampler.coordinates.given, *(f"{name}=" for name in kwargs)]:
            needed = ", ".join(needs)
            log.warning(f"Sampling through pm.sample, which is slower, for the sake of {needed}.")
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
                **shared,
                **kwargs,
            )
        else:
            results = Results(
                sampler, var_names, tune, not discard_tuned_samples, idata_kwargs or {}
            )
            # The same use of the seed as in pm.sample, so that the interfaces give the same draws
            rngs = get_random_generator(random_seed).spawn(chains)
            seeds = [rng.integers(2**30) for rng in rngs]
            points = [sampler.initial_point] * chains
            if starts:
                points = [start(seed) for start, seed in zip(starts, seeds, strict=True)]
            size, began = sampler.structure.size, time.perf_counter()
            records = [ChainRecord(size, results.first, tune + draws) for _ in range(chains)]
            _run_chains(sampler, points, rngs, records, tune, cores, progressbar and not quiet)
            arrays = results.arrays(records)
            idata = results.to_datatree(
                arrays, time.perf_counter() - began + sampler.search_seconds
            )
            for accepted in np.asarray(idata["sample_stats/accepted"]):
                if message := stuck_message(accepted.sum(), len(accepted), proposal):
                    log.warning(message)
            if compute_convergence_checks:
                with keeping_the_draws("check their convergence"):
                    findings = run_convergence_checks(idata, model)
                    log_warnings([] if quiet else findings)
    if bambi_model is not None:
        with keeping_the_draws("give them Bambi's form, so the intercept is still centred"):
            idata = as_bambi_fit(bambi_model, idata, *tidying)
    return idata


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
    sampler: Sampler,
    points: Sequence[PointType],
    rngs: Sequence[np.random.Generator],
    records: list[ChainRecord],
    tune: int,
    cores: int,
    shows_progress: bool,
) -> None:
    """Fill `records`, or as much of them as Ctrl-C allows."""
    halt, troubles = Halt(), set()
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    progress = Progress(*columns, disable=not shows_progress)
    pool, helpers = ThreadPoolExecutor(cores), ThreadPoolExecutor(cores)

    def run_chain(number: int) -> None:
        record = records[number]
        task = progress.add_task(f"Chain {number}", total=record.total)
        spare = helpers if cores >= 2 * len(records) else None
        run = Run(sampler, points[number], rngs[number], spare, halt)
        run.disperse()
        for batch in run.warm_up(tune):
            record.add(batch)
            progress.update(task, completed=record.made)
        troubles.add(run.trouble)
        while record.made < record.total:
            record.add(run.draw(record.total - record.made))
            progress.update(task, completed=record.made)

    with one_blas_thread(), progress if shows_progress else nullcontext():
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
