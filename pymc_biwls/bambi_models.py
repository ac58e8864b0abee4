"""Bambi's models, wherever a PyMC model is taken. Bambi itself is never imported."""

from typing import Any

from pymc import Model, modelcontext


def is_bambi(model: Any) -> bool:
    return any(kind.__module__.startswith("bambi.") for kind in type(model).__mro__)


def pymc_model(model: Any) -> Model:
    """The PyMC model given, the one in context, or the one that a Bambi model builds."""
    if not is_bambi(model):
        return modelcontext(model)
    if not model.built:
        model.build()
    return model.backend.model


def is_from_bambi(model: Model) -> bool:
    """Whether this is the PyMC model inside a Bambi one, whose intercept is not the user's."""
    return "__obs__" in model.coords and any("Intercept" in rv.name for rv in model.free_RVs)


def recorded_names(model: Any) -> list[str]:
    """What `fit` records: everything but the likelihood's parameters, which have rows."""
    built = pymc_model(model)
    by_row = {x.name for x in built.deterministics} & set(model.family.likelihood.params)
    return [rv.name for rv in built.unobserved_RVs if rv.name not in by_row]
