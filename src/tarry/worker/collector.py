"""While a worker is open, the garbage collector looks at young objects less often.

One commit's worth of runs makes thousands of objects that die with the next. At Python's default
the collector walks them again and again, which takes an eighth of a busy worker's time.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_DEFAULTS = (700, 2000)  # of Python 3.11 and 3.12, and of later ones
_YOUNG_OBJECTS = 25_000


@contextmanager
def relaxed() -> Iterator[None]:
    """Leaves alone a threshold that the application has set."""
    young, *older = gc.get_threshold()
    is_ours = young in _DEFAULTS
    if is_ours:
        gc.set_threshold(_YOUNG_OBJECTS, *older)
    try:
        yield
    finally:
        if is_ours and gc.get_threshold()[0] == _YOUNG_OBJECTS:
            gc.set_threshold(young, *older)
