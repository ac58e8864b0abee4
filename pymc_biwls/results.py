"""From chains of coordinates to the DataTree that `pm.sample` would return."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
from arviz_base import dict_to_dataset
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from xarray import DataTree

from pymc_biwls.compat import DataTreeConverter, get_default_varnames, ops
from pymc_biwls.errors import quoted
from pymc_biwls.evaluation import BatchEvaluator, operation
from pymc_biwls.heartbeat import log
from pymc_biwls.mcmc.batch import STATISTICS, Batch
from pymc_biwls.posterior import Posterior
from pymc_biwls.recognize.model_graph import ModelGraph

# Arrays that stay in cache, but with enough draws for a matrix product to pay, while memory allows
_BATCH_NUMBERS, _LEAST_DRAWS, _MOST_NUMBERS = 2**17, 16, 2**21


@contextmanager
def keeping_the_draws(task: str) -> Iterator[None]:
    """Report a failure after sampling, or a second Ctrl-C, and go on without that part."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        cause = " ".join([type(error).__name__, *str(error).splitlines()[:1]])
        log.error(f"The draws are returned, but sample() could not {task} ({cause}).")


class ChainRecord:
    """The draws of one chain from number `first` on, counting those of the warm-up."""

    def __init__(self, size: int, first: int, total: int) -> None:
        self.first, self.made, self.total = first, 0, total
        self.coordinates = np.empty((total - first, size))
        self.statistics = np.empty((total - first, len(STATISTICS)))

    def add(self, batch: Batch) -> None:
        kept = batch.part(slice(max(self.first - self.made, 0), None))
        rows = slice(start := max(self.made - self.first, 0), start + kept.draws)
        self.coordinates[rows], self.statistics[rows] = kept.coordinates, kept.statistics
        self.made += batch.draws


class Results:
    """What the user wants recorded. Build it before sampling, so that bad arguments fail then."""

    def __init__(
        self,
        posterior: Posterior,
        var_names: Sequence[str] | None,
        tune: int,
        discards_tuning: bool,
        idata_kwargs: dict[str, Any],
    ) -> None:
        self._source, self._model, self._tune = posterior, posterior.graph.model, tune
        settings = {"save_warmup": not discards_tuning, **idata_kwargs}
        self._densities = {x: settings.pop(x, False) for x in ("log_likelihood", "log_prior")}
        self._converter = DataTreeConverter(prior={}, model=self._model, **settings)
        self._first = tune if discards_tuning else 0
        key = "recorded", None if var_names is None else tuple(var_names)
        variables = posterior.graph.memory(key, lambda: _recorded_variables(self._model, var_names))
        with_transformed = self._converter.include_transformed
        names = get_default_varnames([x.name for x in variables], with_transformed)
        if by_row := posterior.unrecorded.intersection(var_names or ()):
            raise ValueError(f"var_names has {quoted(by_row)}, with a value for each row of data.")
        if posterior.unrecorded and self._densities["log_likelihood"]:
            raise ValueError("The log_likelihood would have a value for each row of data: drop it.")
        self._variables = [x for x in variables if x.name in set(names) - posterior.unrecorded]
        derived = {variable.name for variable in self._model.deterministics}
        self._free = self._computer([x for x in self._variables if x.name not in derived], False)
        self._derived = [x for x in self._variables if x.name in derived]
        self._all_derived = self._computer(self._derived, True)

    def record(self, draws: int) -> ChainRecord:
        return ChainRecord(self._source.layout.structure.size, self._first, self._tune + draws)

    def arrays(self, records: list[ChainRecord]) -> dict[str, dict[str, np.ndarray]]:
        """The posterior and the sample stats, each variable as (chain, draw, ...); only once."""
        records, stop = _largest_rectangle(records, self._tune)
        chains = [record.coordinates[: stop - self._first] for record in records]
        table = np.array([record.statistics[: stop - self._first] for record in records])
        stats = {x: table[..., k].astype(STATISTICS[x]) for k, x in enumerate(STATISTICS)}
        return {"posterior": self._posterior(chains), "sample_stats": stats}

    def _posterior(self, chains: list[np.ndarray]) -> dict[str, np.ndarray]:
        size = self._batch_size(False)
        for chain in chains:
            for start in range(0, len(chain), size):
                self._source.coordinates.restore(chain[start : start + size], {})
        posterior = self._free(chains)
        with keeping_the_draws("compute the Deterministics"):
            try:
                posterior |= self._all_derived(chains)
            except Exception:
                for variable in self._derived:
                    with keeping_the_draws(f"compute the Deterministic '{variable.name}'"):
                        posterior |= self._computer([variable], True)(chains)
        return {x.name: posterior[x.name] for x in self._variables if x.name in posterior}

    def _computer(self, variables: list[Variable], is_derived: bool) -> Callable[[list], dict]:
        """Many draws at a time or, where PyTensor cannot do that, just as `pm.sample` does it."""
        graph = self._source.graph
        key = *variables, *(value.type for value in graph.values.values())
        batched = graph.memory(key, lambda: _batched(graph, variables, is_derived))

        def compute(chains: list[np.ndarray]) -> dict[str, np.ndarray]:
            if batched:
                with suppress(Exception):
                    return self._collected(variables, chains, batched, is_derived)
            return self._one_by_one(variables, chains, is_derived) if variables else {}

        return compute

    def _one_by_one(
        self, variables: list[Variable], chains: list[np.ndarray], is_derived: bool
    ) -> dict[str, np.ndarray]:
        inputs = self._model.value_vars
        single = self._model.compile_fn(
            variables, inputs=inputs, point_fn=False, on_unused_input="ignore"
        )

        def one_at_a_time(*values: np.ndarray) -> list[np.ndarray]:
            rows = [single(*row) for row in zip(*values, strict=True)]
            return [np.array(column) for column in zip(*rows, strict=True)]

        return self._collected(variables, chains, one_at_a_time, is_derived)

    def _batch_size(self, has_rows: bool) -> int:
        """A small Deterministic may still pass through every row."""
        layout = self._source.layout
        width = layout.mixing.shape[1] + has_rows * sum(x.design.model_rows for x in layout.parts)
        return 1 + max(_BATCH_NUMBERS // width, min(_LEAST_DRAWS, _MOST_NUMBERS // width))

    def _collected(
        self, variables: list[Variable], chains: list[np.ndarray], compute: Callable, has_rows: bool
    ) -> dict[str, np.ndarray]:
        arrays, size = {}, self._batch_size(has_rows)
        for number, chain in enumerate(chains):
            for start in range(0, len(chain), size):
                values = self._source.coordinates.split(chain[start : start + size])
                for variable, result in zip(variables, compute(*values.values()), strict=True):
                    if variable.name not in arrays:
                        shape = np.shape(result)[np.ndim(result) - variable.ndim :]
                        shape = len(chains), len(chain), *shape
                        arrays[variable.name] = np.empty(shape, dtype=variable.dtype)
                    arrays[variable.name][number, start : start + size] = result
        return arrays

    def to_datatree(self, arrays: dict[str, dict[str, np.ndarray]], seconds: float) -> DataTree:
        converter, split, groups = self._converter, self._tune - self._first, {}
        attrs = {"sampling_time": seconds, "tuning_steps": self._tune, **self._source.attrs}
        dataset = partial(dict_to_dataset, inference_library=pm, attrs=attrs)
        parts = [("", slice(split, None))] + [("warmup_", slice(split))] * (split > 0)
        for prefix, rows in parts[: 1 + converter.save_warmup]:
            for group, variables in arrays.items():
                draws = {name: array[:, rows] for name, array in variables.items()}
                dims = converter.dims if group == "posterior" else None
                labels = {"coords": converter.coords, "dims": dims}
                with keeping_the_draws("label their axes with the model's coords and dims"):
                    groups[prefix + group] = dataset(draws, **labels)
                if prefix + group not in groups:
                    groups[prefix + group] = dataset(draws)
        with keeping_the_draws("add the model's data to them"):
            groups["observed_data"] = self._recorded(converter.observed_data_to_xarray())
            groups["constant_data"] = self._recorded(converter.constant_data_to_xarray())
        idata = DataTree.from_dict({name: x for name, x in groups.items() if x is not None})
        for name, wanted in self._densities.items():
            if wanted:
                with keeping_the_draws(f"compute the {name}"):
                    names = None if wanted is True else wanted
                    compute = getattr(pm.stats, f"compute_{name}")
                    compute(idata, var_names=names, model=self._model, progressbar=False)
        return idata

    def _recorded(self, data: Any) -> Any:
        names = [name for name in data or () if name not in self._source.unrecorded]
        return data[names] if names else None


def _batched(graph: ModelGraph, variables: list[Variable], is_derived: bool) -> Callable | None:
    with suppress(Exception):
        inputs, outputs = graph.as_tensors(variables)
        if variables and ops.Scan not in map(operation, ancestors(outputs)):  # slow in Python
            return BatchEvaluator(inputs, [], outputs, stabilise=is_derived)
    return None


def _recorded_variables(model: pm.Model, var_names: Sequence[str] | None) -> list[Variable]:
    """The graphs, over the value variables, of what goes into the posterior."""
    if var_names is None:
        return model.unobserved_value_vars
    chosen = [variable for variable in model.unobserved_RVs if variable.name in var_names]
    if unknown := set(var_names) - {variable.name for variable in chosen}:
        raise ValueError(f"var_names has names that are not in the model: {sorted(unknown)}.")
    return model.replace_rvs_by_values(chosen)


def _largest_rectangle(records: list[ChainRecord], tune: int) -> tuple[list[ChainRecord], int]:
    """After an interruption, the chains and the common length that keep the most draws."""
    stop = max(
        (record.made for record in records),
        key=lambda made: (made - tune) * sum(record.made >= made for record in records),
    )
    if stop <= tune:
        raise KeyboardInterrupt("Sampling was interrupted before the first draw after warm-up.")
    return [record for record in records if record.made >= stop], stop
