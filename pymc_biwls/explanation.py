"""What was found in a model, in words."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd

from pymc_biwls.bambi_models import pymc_model
from pymc_biwls.errors import UnsupportedModelError
from pymc_biwls.recognize.reader import Recognition, recognize
from pymc_biwls.structure import Structure

_LIKELIHOOD_COLUMNS = ["likelihood", "family", "link", "rows", "rows in a pass", "terms"]
_VARIABLE_COLUMNS = ["variable", "size", "taken", "role"]
_LISTED = 8


@dataclass(frozen=True, repr=False)
class Explanation:
    """Prints as text, and renders as tables in a notebook.

    Attributes
    ----------
    likelihoods : DataFrame
        One row for each likelihood read as a regression.
    variables : DataFrame
        One row for each free variable: whether the step takes it, and as what or why not.
    notes : list of str
        Why any other likelihood was not read.
    """

    likelihoods: pd.DataFrame
    variables: pd.DataFrame
    notes: list[str]

    def __repr__(self) -> str:
        tables = [table.to_string(index=False) for table in self._tables()]
        return "\n\n".join([*tables, *self.notes])

    def _repr_html_(self) -> str:
        notes = [pd.DataFrame({"note": self.notes})] if self.notes else []
        return "".join(table.to_html(index=False) for table in [*self._tables(), *notes])

    def _tables(self) -> list[pd.DataFrame]:
        return [table for table in (self.likelihoods, self.variables) if len(table)]


def explain(model: Any = None) -> Explanation:
    """Say how `BIWLSMetropolis()` reads a model, without compiling or sampling.

    Parameters
    ----------
    model : pymc.Model or bambi.Model, optional
        The model in context by default.

    Returns
    -------
    Explanation
        For a model that the step refuses, its notes give the reason.
    """
    model = pymc_model(model)
    try:
        recognition = recognize(model)
    except UnsupportedModelError as refusal:
        refused = [(rv.name, None, False, "the model is refused") for rv in model.free_RVs]
        return _explanation([], refused, [str(refusal)])
    structure, graph = recognition.structure, recognition.graph
    likelihoods = [(*row, _terms(recognition, row[0])) for row in _likelihoods(structure)]
    variables = [
        (
            name,
            graph.graphs.size(value),
            name in structure.blocks,
            recognition.left_out.get(name) or _role(structure, name),
        )
        for name, value in graph.values.items()
    ]
    return _explanation(likelihoods, variables, list(recognition.unread.values()))


def _likelihoods(structure: Structure) -> list[tuple[str, str, str, int, int]]:
    """Name, family, link, rows and rows in a pass. One likelihood may be read in several parts."""
    found = []
    for name, group in groupby(structure.likelihoods, key=lambda likelihood: likelihood.name):
        (_, family, _), *_ = parts = list(group)
        rows = sum(x.design.model_rows for x in parts), sum(x.design.rows for x in parts)
        found.append((name, family.name, family.link, *rows))
    return found


def _explanation(likelihoods: list, variables: list, notes: list[str]) -> Explanation:
    return Explanation(
        pd.DataFrame(likelihoods, columns=_LIKELIHOOD_COLUMNS),
        pd.DataFrame(variables, columns=_VARIABLE_COLUMNS),
        notes,
    )


def summary_line(recognition: Recognition) -> str:
    """The explanation in one line, for the log."""
    found = ", ".join(
        f"{name} ~ {family} ({link} link, {rows:,} rows)"
        for name, family, link, rows, _ in _likelihoods(recognition.structure)
    )
    parts = [found, f"takes {_listed(list(recognition.structure.blocks))}"]
    parts += [f"leaves {name} to PyMC (it {why})" for name, why in recognition.left_out.items()]
    return "BIWLSMetropolis: " + "; ".join([*parts, *recognition.unread.values()])


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return ", ".join(names[:_LISTED]) + more


def _terms(recognition: Recognition, likelihood: str) -> str:
    graph = recognition.graph
    roots = graph.graphs.roots(graph.terms[likelihood])
    return _listed([name for name, value in graph.values.items() if value in roots])


def _role(structure: Structure, name: str) -> str:
    members = np.arange(structure.size)[structure.blocks[name].span]
    if np.isin(members, structure.effects.coordinate).any():
        return "effects"
    if np.isin(members, structure.drivers).any():
        return "scale or other non-linear parameter"
    is_in_design = structure.mixing[:, members].nnz
    return "coefficients or dispersion" if is_in_design else "parameter of a prior"
