"""How much memory a call takes."""

import tracemalloc


def with_peak(function, *args):
    """The call's result, and the most bytes that Python and NumPy held at once during it, beyond what they held."""
    tracemalloc.start()
    try:
        return function(*args), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
