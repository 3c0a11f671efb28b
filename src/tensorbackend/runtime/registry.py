"""Finds the backends that are installed."""

from __future__ import annotations

from functools import cache
from importlib.metadata import EntryPoint, entry_points

from tensorbackend.errors import BackendUnavailableError
from tensorbackend.runtime.backend import Backend

_GROUP = "tensorbackend.backends"
_loaded: dict[str, Backend] = {}


@cache
def _entry_points() -> dict[str, EntryPoint]:
    # The host's backend is asked first whether it owns an array, so that it need not load the others.
    return {
        entry.name: entry for entry in sorted(entry_points(group=_GROUP), key=lambda e: (e.name != "numpy", e.name))
    }


def installed_backends() -> list[str]:
    return list(_entry_points())


def find_backend(backend: str | Backend) -> Backend:
    """The backend of that name, whether or not it can run here."""
    if isinstance(backend, Backend):
        return backend
    if backend not in _loaded:
        if backend not in _entry_points():
            _entry_points.cache_clear()  # It may have been installed since we looked.
        if backend not in _entry_points():
            raise BackendUnavailableError(f"there is no backend {backend!r}. Installed: {', '.join(_entry_points())}.")
        try:
            _loaded.setdefault(backend, _entry_points()[backend].load()())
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


def owner_of(array: object) -> Backend | None:
    """The installed backend whose array this is."""
    for name in _entry_points():
        try:
            backend = find_backend(name)
        except BackendUnavailableError:
            continue
        if backend.owns(array):
            return backend
    return None
