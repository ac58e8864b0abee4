"""What was found in a model, in words."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd

from pymc_biwls.bambi_models import pymc_model
from pymc_biwls.density.layout import Layout
from pymc_biwls.errors import UnsupportedModelError, listed
from pymc_biwls.recognize.reader import Recognition, recognize
from pymc_biwls.regression import Regression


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
    regression, graph = recognition.regression, recognition.graph
    likelihoods = [(*row, _terms(recognition, row[0])) for row in _likelihoods(regression)]
    variables = [
        (
            name,
            graph.inspector.size(value),
            name in regression.structure.blocks,
            recognition.left_out.get(name) or _role(regression, name),
        )
        for name, value in graph.values.items()
    ]
    return _explanation(likelihoods, variables, list(recognition.unread.values()))


def _likelihoods(regression: Regression) -> Iterator[tuple[str, str, str, int]]:
    """Name, family, link and rows. One likelihood may be read in several parts."""
    kind = attrgetter("name", "family.name", "family.link")
    for key, parts in groupby(regression.likelihoods, kind):
        yield *key, sum(part.rows for part in parts)


def _explanation(likelihoods: list, variables: list, notes: list[str]) -> Explanation:
    first = pd.DataFrame(likelihoods, columns=["likelihood", "family", "link", "rows", "terms"])
    second = pd.DataFrame(variables, columns=["variable", "size", "taken", "role"])
    return Explanation(first, second, notes)


def summary_line(recognition: Recognition) -> str:
    """The explanation in one line, for the log."""
    found = ", ".join(
        f"{name} ~ {family} ({link} link, {rows:,} rows)"
        for name, family, link, rows in _likelihoods(recognition.regression)
    )
    parts = [found or "no rows", f"takes {listed(recognition.coordinates.blocks)}"]
    parts += [f"leaves {name} to PyMC (it {why})" for name, why in recognition.left_out.items()]
    return "BIWLSMetropolis: " + "; ".join([*parts, *recognition.unread.values()])


def split_line(layout: Layout, stride: int = 0) -> str:
    """Which rows the sub-steps read, and how the rest are tested: by sample, unless by `stride`."""
    rest = f"a full pass follows every {stride}" if stride else "each draw reads a random few"
    return "; ".join(
        f"sub-steps read {design.rows:,} of the {light.whole.rows:,} distinct rows of {name} and a "
        f"summary of the rest, and {rest}, which keeps the draws exact"
        for name, _, design, _, light in layout.parts
        if light
    )


def _terms(recognition: Recognition, likelihood: str) -> str:
    graph = recognition.graph
    roots = graph.inspector.roots(graph.terms[likelihood])
    return listed([name for name, value in graph.values.items() if value in roots])


def _role(regression: Regression, name: str) -> str:
    structure = regression.structure
    members = np.arange(structure.size)[structure.blocks[name].span]
    if structure.fields and name in structure.fields.hyperparameters:
        return f"field, under {listed(structure.fields.hyperparameters[name]) or 'a fixed prior'}"
    if np.isin(members, structure.effects.coordinate).any():
        return "effects"
    if np.isin(members, structure.drivers).any():
        return "scale or other non-linear parameter"
    is_in_design = regression.mixing[:, members].nnz
    return "coefficients or dispersion" if is_in_design else "parameter of a prior"
