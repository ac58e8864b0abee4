"""Make small data take the route of tall ones."""

import numpy as np

from pymc_biwls.density import layout
from pymc_biwls.geometry import bounded_rows, fitted_rows
from pymc_biwls.mcmc import warmup


def force_sampled_test(patch=setattr, spare_sds=1.0):
    """Rows stay light however badly the quadratic fits, and some points lie beyond the radius."""
    patch(layout, "_is_tall", lambda design, family: family.envelope is not None)
    patch(bounded_rows, "_MOST_WORK", np.inf)
    patch(bounded_rows, "_HEAVY", 1000.0)
    patch(bounded_rows, "_SPARE_SDS", spare_sds)


def force_guide(patch=setattr):
    """Every row is light, and a full pass follows every third sub-step."""
    patch(fitted_rows, "_WORTHWHILE", 0)
    patch(fitted_rows, "_LEAST_GAIN", 0)
    patch(fitted_rows, "_PASSES", 0)
    patch(fitted_rows, "_LEVELS", np.array([np.inf]))
    patch(warmup, "fit_guide", lambda *arguments: fitted_rows.fit_guide(*arguments[:-1], 3))
