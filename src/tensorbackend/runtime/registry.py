"""Finds the backends that are installed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache
from importlib.metadata import EntryPoint, distributions, entry_points

import numpy as np

from tensorbackend.errors import BackendUnavailableError
from tensorbackend.runtime.backend import Backend

_GROUP = "tensorbackend.backends"
_CONTAINERS = (tuple, list, dict, str, bytes, range)
_loaded: dict[str, Backend] = {}


@cache
def _entry_points() -> dict[str, EntryPoint]:
    return _by_name([*entry_points(group=_GROUP), *_own_entry_points().values()])


@cache
def _own_entry_points() -> dict[str, EntryPoint]:
    """Those that ship with us. Reading every distribution's takes longer than most first calls."""
    copies = (copy.entry_points.select(group=_GROUP) for copy in distributions(name="tensorbackend"))
    # What is left of an earlier install may come first on the path, and name none.
    return _by_name(next(filter(None, copies), ()))


def _by_name(entries: Iterable[EntryPoint]) -> dict[str, EntryPoint]:
    # The host's backend is asked first whether it owns an array, so that it need not load the others.
    return {entry.name: entry for entry in sorted(entries, key=lambda entry: (entry.name != "numpy", entry.name))}


def _entry_point(name: str) -> EntryPoint:
    if name in _own_entry_points():
        return _own_entry_points()[name]
    if name not in _entry_points():
        _entry_points.cache_clear()  # It may have been installed since we looked.
    if name not in _entry_points():
        raise BackendUnavailableError(f"there is no backend {name!r}. Installed: {', '.join(_entry_points())}.")
    return _entry_points()[name]


def installed_backends() -> list[str]:
    return list(_entry_points())


def find_backend(backend: str | Backend) -> Backend:
    """The backend of that name, whether or not it can run here."""
    if type(backend) is not str and isinstance(backend, Backend):
        return backend
    if backend not in _loaded:
        entry = _entry_point(backend)
        try:
            _loaded.setdefault(backend, entry.load()())
        except Exception as error:
            raise BackendUnavailableError(f"the backend {backend!r} failed to load: {error}") from error
    return _loaded[backend]


def why_unavailable(name: str) -> str | None:
    try:
        find_backend(name).check()
    except BackendUnavailableError as error:
        return str(error)
    return None


def available_backends() -> list[str]:
    """The names of the backends that work on this machine."""
    return [name for name in installed_backends() if why_unavailable(name) is None]


def _candidates(obj: object) -> Iterator[str]:
    """The backends that may own `obj`. Most of what a trace meets is plainly no array, and loads none of them."""
    if isinstance(obj, np.generic) or (hasattr(type(obj), "__getitem__") and not isinstance(obj, _CONTAINERS)):
        yield from _own_entry_points()
        yield from (name for name in _entry_points() if name not in _own_entry_points())


def owner_of(array: object) -> Backend | None:
    """The installed backend whose array this is."""
    if type(array) is np.ndarray:
        return find_backend("numpy")
    for name in _candidates(array):
        try:
            backend = find_backend(name)
        except BackendUnavailableError:
            continue
        if backend.owns(array):
            return backend
    return None
