"""From chains of coordinates to the DataTree that `pm.sample` would return."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
from arviz_base import dict_to_dataset
from pymc.backends.arviz import DataTreeConverter
from pymc.util import get_default_varnames
from pytensor.graph.basic import Variable
from xarray import DataTree

from pymc_biwls.engine.batch import STATISTICS, Batch
from pymc_biwls.native.interpreter import batched_program
from pymc_biwls.sampler import Sampler

_BATCH_NUMBERS = 2**21


class ChainRecord:
    """The draws of one chain from number `first` on, counting those of the warm-up."""

    def __init__(self, size: int, first: int, total: int) -> None:
        self.first, self.made = first, 0
        self.coordinates = np.empty((total - first, size))
        self.statistics = np.empty((total - first, len(STATISTICS)))

    def add(self, batch: Batch) -> None:
        kept = batch.part(slice(max(self.first - self.made, 0), None))
        rows = slice(start := max(self.made - self.first, 0), start + kept.draws)
        self.coordinates[rows], self.statistics[rows] = kept.coordinates, kept.statistics
        self.made += batch.draws


def recorded_variables(model: pm.Model, var_names: Sequence[str] | None) -> list[Variable]:
    """The graphs, over the value variables, of what goes into the posterior."""
    if var_names is None:
        return model.unobserved_value_vars
    chosen = [variable for variable in model.unobserved_RVs if variable.name in var_names]
    if unknown := set(var_names) - {variable.name for variable in chosen}:
        raise ValueError(f"var_names has names that are not in the model: {sorted(unknown)}.")
    return model.replace_rvs_by_values(chosen)


def to_datatree(
    sampler: Sampler,
    records: list[ChainRecord],
    variables: list[Variable],
    tune: int,
    seconds: float,
    idata_kwargs: dict[str, Any],
) -> DataTree:
    model, first = sampler.recognition.graph.model, records[0].first
    records, stop = _largest_rectangle(records, tune)
    settings = {"save_warmup": first < tune, **idata_kwargs}
    densities = {name: settings.pop(name, False) for name in ("log_likelihood", "log_prior")}
    converter = DataTreeConverter(prior={}, model=model, **settings)
    names = get_default_varnames([x.name for x in variables], converter.include_transformed)
    posterior = _evaluate(sampler, [x for x in variables if x.name in names], records, stop - first)
    statistics = np.array([record.statistics[: stop - first] for record in records])
    stats = {
        name: statistics[..., k].astype(dtype) for k, (name, dtype) in enumerate(STATISTICS.items())
    }

    groups = {}
    attrs = {"sampling_time": seconds, "tuning_steps": tune}
    for prefix, rows in [("", slice(tune - first, None)), ("warmup_", slice(tune - first))]:
        if not prefix or (converter.save_warmup and first < tune):
            for group, arrays, dims in [
                ("posterior", posterior, converter.dims),
                ("sample_stats", stats, None),
            ]:
                groups[prefix + group] = dict_to_dataset(
                    {name: array[:, rows] for name, array in arrays.items()},
                    inference_library=pm,
                    coords=converter.coords,
                    dims=dims,
                    attrs=attrs,
                )
    groups["observed_data"] = converter.observed_data_to_xarray()
    groups["constant_data"] = converter.constant_data_to_xarray()
    idata = DataTree.from_dict({name: data for name, data in groups.items() if data is not None})
    for name, wanted in densities.items():
        if wanted:
            compute = getattr(pm.stats, f"compute_{name}")
            compute(
                idata, var_names=None if wanted is True else wanted, model=model, progressbar=False
            )
    return idata


def _largest_rectangle(records: list[ChainRecord], tune: int) -> tuple[list[ChainRecord], int]:
    """After an interruption, the chains and the common length that keep the most draws."""
    stop = max(
        (record.made for record in records),
        key=lambda made: (made - tune) * sum(record.made >= made for record in records),
    )
    if stop <= tune:
        raise KeyboardInterrupt("Sampling was interrupted before the first draw after warm-up.")
    return [record for record in records if record.made >= stop], stop


def _evaluate(
    sampler: Sampler, variables: list[Variable], records: list[ChainRecord], draws: int
) -> dict[str, np.ndarray]:
    """Each variable as (chain, draw, ...), computed for many draws at a time."""
    graph = sampler.recognition.graph
    outputs = graph.tidy(variables)
    program = batched_program(list(graph.values.values()), [], outputs)
    shapes = [graph.graphs.shape(output) for output in outputs]
    arrays = [
        np.empty((len(records), draws, *shape), dtype=output.dtype)
        for output, shape in zip(outputs, shapes, strict=True)
    ]
    # A small Deterministic may still pass through every row.
    has_rows = bool(graph.model.deterministics)
    rows = has_rows * sum(x.design.model_rows for x in sampler.structure.likelihoods)
    size = 1 + _BATCH_NUMBERS // (rows + sampler.structure.size + sum(x[0, 0].size for x in arrays))
    for chain, record in enumerate(records):
        for start in range(0, draws, size):
            span = slice(start, min(start + size, draws))
            values = sampler.coordinates.to_values(record.coordinates[span], {})
            for array, result in zip(arrays, program(*values.values()), strict=True):
                array[chain, span] = result
    return {variable.name: array for variable, array in zip(variables, arrays, strict=True)}
