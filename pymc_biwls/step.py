"""The sampler as a step method for `pm.sample`."""

import pickle
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pymc.stats.convergence import SamplerWarning, WarningType
from pymc.step_methods.compound import BlockedStep, StepMethodState
from pymc.step_methods.state import dataclass_state
from pymc.util import get_random_generator, get_value_vars_from_user_vars
from pytensor.graph.basic import Variable
from rich.progress import TextColumn
from rich.table import Column

from pymc_biwls.bambi_models import pymc_model
from pymc_biwls.engine.batch import STATISTICS, Batch
from pymc_biwls.explanation import summary_line
from pymc_biwls.run import Run, stuck_message
from pymc_biwls.sampler import Options, PointType, Proposal, Sampler, log, one_blas_thread

Draw = tuple[dict[str, np.ndarray], dict[str, Any]]

_LEAST_BETWEEN_WARM_UPS = 25  # tuning draws, in which the other steps move


@dataclass_state
class BIWLSMetropolisState(StepMethodState):
    tune: bool
    snapshot: bytes


@dataclass
class Progress:
    """How far one chain of `pm.sample` has come. Direct calls of the step plan no draws."""

    tune: int = 0
    draws: int = 0
    is_planned: bool = False
    calls: int = 0
    accepted: float = 0.0
    next_warm_up: int = _LEAST_BETWEEN_WARM_UPS
    left_at: list[bytes] = field(default_factory=list)
    ahead: deque[Draw] = field(default_factory=deque)
    """Draws that are made and not yet handed over."""
    trouble: str | None = None


class BIWLSMetropolis(BlockedStep):
    """Metropolis-Hastings for regression models, with Gamerman's IWLS proposal.

    The step reads the design, outcomes and priors from the model's graph, and samples the
    coefficients, group effects, scales and dispersions as one block.

    Parameters
    ----------
    vars : list of variables, optional
        By default all that the step can take; `pm.sample` assigns the rest.
    proposal : {"auto", "gamerman"}
        "auto" holds the weights after a warm-up and cuts the step into as many sub-steps as the
        posterior needs. "gamerman" is the textbook algorithm, which can stick.
    target_accept : float, optional
        The acceptance rate at which the warm-up aims; by default between 0.85 and 0.975.
    start_at_mode : bool
        Whether each chain starts from its own point near the mode, or from PyMC's initial point.
    model : pymc.Model or bambi.Model, optional
        The model in context by default.
    rng : seed or Generator, optional
        For direct calls of `step`; `pm.sample` seeds each chain itself.
    initial_point : dict, optional
        Where to look for the posterior if its density is zero around the model's initial point.

    Raises
    ------
    UnsupportedModelError
        If the model is not a regression, or its posterior is improper.
    InvalidDataError
        If a row of data is not finite, or is impossible under the likelihood.

    Examples
    --------
    >>> with model:
    ...     idata = pm.sample(step=BIWLSMetropolis())
    """

    name = "biwls_metropolis"
    stats_dtypes_shapes: dict[str, tuple] = {
        **{name: (dtype, []) for name, dtype in STATISTICS.items()},
        "warning": (SamplerWarning, None),
    }
    _state_class = BIWLSMetropolisState

    def __new__(cls, vars: Any = None, **kwargs: Any) -> "BIWLSMetropolis":
        if kwargs.get("blocked") is False:
            raise ValueError("BIWLSMetropolis samples its variables as one block: drop blocked=.")
        kwargs["model"] = pymc_model(kwargs.get("model"))
        return super().__new__(cls, *(() if vars is None else (vars,)), **kwargs)

    def __init__(
        self,
        vars: Variable | Sequence[Variable] | None = None,
        *,
        proposal: Proposal = "auto",
        target_accept: float | None = None,
        start_at_mode: bool = True,
        model: Any = None,
        rng: Any = None,
        blocked: bool = True,
        initial_point: PointType | None = None,
        compile_kwargs: dict | None = None,
    ) -> None:
        self._model = pymc_model(model)
        names = None
        if vars is not None:
            values = get_value_vars_from_user_vars(vars, self._model)
            names = [self._model.values_to_rvs[value].name for value in values]
        self._options = Options(names, proposal, target_accept, initial_point)
        self._start_at_mode = start_at_mode
        self._sampler: Sampler | None = None
        self._run: Run | None = None
        self._progress, self.tune, self.rng = Progress(), False, get_random_generator(rng)
        log.info(summary_line(self.sampler.recognition))
        # The step warms up for as long as it needs whatever `tune` is, so alone it asks for none.
        self.default_tune_steps = None if self.sampler.coordinates.given else 0

    @property
    def sampler(self) -> Sampler:
        """The model as read, read again if `pm.set_data` has changed it."""
        if self._sampler is None or self._sampler.data.is_replaced():
            self._sampler = self._run = None  # frees the old design first
            sampler = self._sampler = Sampler(self._model, self._options)
            # One draw now, or each forked worker would compile what a chain first needs.
            Run(sampler, sampler.initial_point, np.random.default_rng(0)).draw(1)
        return self._sampler

    def _checked_sampler(self) -> Sampler:
        """The same, after a look at every array, which is too slow for each draw of a chain."""
        if self.sampler.data.is_edited():
            self._sampler = None
        return self.sampler

    @property
    def vars(self) -> list[Variable]:
        # pm.sample asks for these before it starts workers, so new data are read and checked once.
        return self._checked_sampler().value_variables

    @property
    def snapshot(self) -> bytes:
        """All that the chain's next draws depend on, for PyMC's `sampling_state`."""
        return pickle.dumps((self._progress, self._run and self._run.memory))

    @snapshot.setter
    def snapshot(self, snapshot: bytes) -> None:
        sampler, self._run = self.sampler, None
        self._progress, memory = pickle.loads(snapshot)
        if memory is not None:
            self._run = Run(sampler, sampler.initial_point, np.random.default_rng(0))
            self._run.memory = memory

    def __getstate__(self) -> dict[str, Any]:
        # A run's routines hold addresses of this process.
        return self.__dict__ | {"_run": None}

    def setup_chain(self, rng: np.random.Generator, tune: int, draws: int) -> None:
        super().setup_chain(rng, tune, draws)
        self.tune, self._progress, self._run = tune > 0, Progress(tune, draws, True), None

    def step(self, point: PointType) -> tuple[dict[str, np.ndarray], list[dict[str, Any]]]:
        """Make one draw from `point`, which is left unchanged."""
        progress = self._progress
        left = progress.tune + progress.draws - progress.calls
        sampler = self.sampler if left > 0 and progress.calls else self._checked_sampler()
        if self._run is None:
            self._run = self._begin(point)
        elif self._fingerprint(point) != progress.left_at:
            self._resume(self._run, point)
        if not progress.ahead:
            # While nothing else moves, draws are made ahead, many to a call of compiled code.
            is_textbook = sampler.options.proposal == "gamerman"
            with one_blas_thread() if is_textbook else nullcontext():
                self._queue(self._run, self._run.draw(1 if self._run.given else left))
        values, stats = progress.ahead.popleft()
        point = {**point, **values}
        progress.left_at = self._fingerprint(point)

        progress.calls += 1
        message = None
        if progress.calls > progress.tune:
            progress.accepted += stats["accepted"]
            message, progress.trouble = progress.trouble, None
        if left == 1:
            proposal = sampler.options.proposal
            message = stuck_message(progress.accepted, progress.draws, proposal) or message
        if message:
            stats["warning"] = SamplerWarning(WarningType.BAD_ACCEPTANCE, message, "warn")
        return point, [stats]

    @staticmethod
    def _fingerprint(point: PointType) -> list[bytes]:
        return [np.asarray(value).tobytes() for value in point.values()]

    def _begin(self, point: PointType) -> Run:
        progress = self._progress
        progress.ahead.clear()
        is_at_mode = progress.is_planned and not progress.calls and self._start_at_mode
        with one_blas_thread():
            run = Run(self.sampler, point, self.rng)
            run.disperse()
            is_seen = is_at_mode and not run.given
            for batch in run.warm_up(progress.tune * is_seen):
                self._queue(run, batch)
            if not is_at_mode:
                if not np.isfinite(run.move_to(point)):
                    raise ValueError(
                        "The log density is not finite at the point given to the step."
                    )
                run.approach()
        progress.trouble = run.trouble
        return run

    def _resume(self, run: Run, point: PointType) -> None:
        """Another step, or the caller, has moved: anything drawn ahead is void."""
        progress = self._progress
        progress.ahead.clear()
        run.move_to(point)
        if not run.given:
            run.approach()
        elif self.tune and progress.calls >= progress.next_warm_up:
            # The conditional posterior changes while the other steps find their way.
            latest = min(3 * progress.calls, progress.tune - _LEAST_BETWEEN_WARM_UPS)
            progress.next_warm_up = max(progress.calls + _LEAST_BETWEEN_WARM_UPS, latest)
            with one_blas_thread():
                run.approach()
                deque(run.warm_up(), maxlen=0)
            progress.trouble = run.trouble

    def _queue(self, run: Run, batch: Batch) -> None:
        values = self.sampler.coordinates.to_values(batch.coordinates, run.given)
        statistics = zip(*(batch.statistic(name).tolist() for name in STATISTICS), strict=True)
        for row, stats in enumerate(statistics):
            point = {name: draws[row, ...] for name, draws in values.items()}
            self._progress.ahead.append(
                (point, dict(zip(STATISTICS, stats, strict=True), warning=None))
            )

    @staticmethod
    def _progressbar_config(n_chains: int = 1) -> tuple[list, dict]:
        columns = [
            TextColumn("{task.fields[biwls_accept]:0.2f}", table_column=Column("Accept", ratio=1)),
            TextColumn("{task.fields[substeps]}", table_column=Column("Sub-steps", ratio=1)),
        ]
        return columns, {"biwls_accept": [0.0] * n_chains, "substeps": [0] * n_chains}

    @staticmethod
    def _make_progressbar_update_functions() -> tuple[Callable]:
        return (lambda stats: {"biwls_accept": stats["accept"], "substeps": stats["substeps"]},)
