"""The int64 words that a routine, its support and Python share during a call."""

from __future__ import annotations

from enum import IntEnum

GIL_NS = 100_000
"""How long a routine runs before it lets go of the GIL."""
MOST_TILES = 64


class State(IntEnum):
    """The words of an activation. After them come an address and a capacity for each array, and then the sites."""

    ARRAYS = 0  # The list.
    ANSWER = 1  # Called without arguments, for the `Service` in the next words.
    SERVICE = 2
    FIRST = 3
    SECOND = 4
    THIRD = 5
    THREAD = 6  # The saved thread state, or 0 while the GIL is held.
    PENDING = 7  # Three words: what a signal's handler raised at a moment when the routine could not be left.
    WORKERS = 10
    ARRAY_COUNT = 11
    MAY_POLL = 12  # Anywhere.
    STREAMS = 13  # The address of the words for each generator of random numbers.
    LOCKS = 14  # That of their `Locks`, or 0.
    END = 16


class Locks(IntEnum):
    """A routine holds these whenever Python is not running. The `acquire` and `release` of each come after them."""

    COUNT = 0
    HELD = 1
    PAUSE = 2  # If other threads may be waiting for one, a function that gives them time to wake.
    END = 3


class Service(IntEnum):
    """All but the first can be tried again."""

    REQUEST = 0  # The routine's own, by number.
    GROW = 1  # Which array, the bytes that it needs, and those to keep.
    ZEROS = 2  # Which array, and its bytes.
    TABLE = 3  # The address of a site, and that of its numbers.
    ATTEND = 4  # The address of a site.
    WORKERS = 5


class LaunchSite(IntEnum):
    """The words of a kernel or a product. An index into its numbers follows for each pointer: see `AXIS`."""

    FUNCTION = 0
    TABLE = 1  # The last that Python made for it, or 0.
    KEY = 2  # The address of the numbers that this was for.
    KEY_LENGTH = 3
    MOST_CUT_NS = 4  # Longer work gets a table.
    POINTERS = 5
    AXES = 6
    NUMBERS = 7
    AXIS = 8  # Along which it is cut. The indices are of the strides along it, or -1.
    UNIT = 9  # Of a block.
    PHASE = 10  # If that axis is a loop's, the index of its phase. Otherwise 0.
    PART_BYTES = 11  # Of the totals that each tile then saves.
    END = 12
