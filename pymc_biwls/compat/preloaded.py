"""For a fork server to import: the seconds of set-up that each of its workers would repeat."""

import pytensor.link.numba.dispatch  # noqa: F401
from numba.core.registry import cpu_target

cpu_target.typing_context.refresh()
cpu_target.target_context.refresh()
