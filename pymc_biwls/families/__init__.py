"""Row log densities, scores and weights. A module here registers its families when imported."""

import importlib
import pkgutil

SOURCE_FILES = tuple(
    str(importlib.import_module(f"{__name__}.{module.name}").__file__)
    for module in pkgutil.iter_modules(__path__)
)
