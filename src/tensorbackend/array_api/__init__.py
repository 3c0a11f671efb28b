"""The array API standard."""

from tensorbackend.array_api.elementwise import *  # noqa: F403
