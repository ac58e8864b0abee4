"""Say, every few seconds, what a long set-up is doing."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pymc_biwls.native import routine

log = logging.getLogger("pymc").getChild("biwls")

_FIRST_WAIT, _GROWTH = 4.0, 1.5  # seconds, and their growth, so that a long wait takes few lines


@contextmanager
def heartbeat(task: str) -> Iterator[Callable[[str], None]]:
    """Gives a function by which to name the next task."""
    tasks, is_over, began = [task], threading.Event(), time.perf_counter()

    def beat() -> None:
        wait = _FIRST_WAIT
        while not is_over.wait(wait):
            doing = "compiling, for this and later fits" if routine.is_loading() else tasks[-1]
            log.info(f"BIWLSMetropolis is {doing} ({time.perf_counter() - began:.0f} s so far).")
            wait *= _GROWTH

    (thread := threading.Thread(target=beat)).start()
    try:
        yield tasks.append
    finally:
        is_over.set()
        thread.join()
