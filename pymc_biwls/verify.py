"""Before sampling, compare the assembled target with the model's own log density."""

import numpy as np
import pytensor

from pymc_biwls.engine.target import Target
from pymc_biwls.errors import UnsupportedModelError
from pymc_biwls.native.interpreter import Program
from pymc_biwls.recognize.reader import Recognition


def model_log_densities(
    recognition: Recognition, points: np.ndarray, given: dict[str, np.ndarray]
) -> list[tuple[float, float]]:
    """PyMC's log density of each row of coordinates, with the sum of its terms' magnitudes."""
    graph, coordinates = recognition.graph, recognition.coordinates
    sampled = {graph.values[name] for name in coordinates.blocks}
    terms = [term for term in graph.terms.values() if graph.graphs.roots(term) & sampled]
    program = Program(list(graph.values.values()), [*terms, *coordinates.log_jacobians])
    values = coordinates.to_values(points, given)
    results = []
    for row in range(len(points)):
        point = (
            given[name] if name in given else values[value.name][row, ...]
            for name, value in graph.values.items()
        )
        parts = program(*point)
        with np.errstate(invalid="ignore"):
            total = sum(np.sum(part, dtype=float) for part in parts)
        results.append((float(total), float(sum(np.abs(part).sum() for part in parts))))
    return results


def verify(
    recognition: Recognition,
    target: Target,
    centres: list[np.ndarray],
    given: dict[str, np.ndarray],
) -> bool:
    """Raise unless the two differ by one constant at points around the first usable centre.

    PyMC's graph is evaluated as it stands, without its stabilising rewrites, so the points keep
    the predictors moderate. Returns whether any centre was usable.
    """
    structure = recognition.structure
    largest = np.concatenate([x.design.largest_entries() for x in structure.likelihoods])
    reach = (abs(structure.mixing).T @ largest)[: structure.size]
    spread = 0.5 / (np.maximum(reach, 1.0) * np.sqrt(len(structure.head) + 1))
    noise = np.random.default_rng(0).standard_normal((3, structure.size))
    tolerance = 1e-5 if pytensor.config.floatX == "float32" else 1e-7
    for centre in centres:
        points = centre + spread * noise
        expected, magnitude = np.transpose(model_log_densities(recognition, points, given))
        if np.isfinite(expected).all():
            found = []
            for point in points:
                target.at(point)
                found.append(target.point.log_f[0])
            if np.ptp(found - expected) <= tolerance * (1 + magnitude.max()):
                return True
            names = "', '".join(likelihood.name for likelihood in structure.likelihoods)
            raise UnsupportedModelError(
                f"The regression read from '{names}' does not have the model's log density "
                f"(they differ by {np.ptp(found - expected):.3g}). Sample this model with "
                "pm.sample()'s default, and please report it."
            )
    return False
