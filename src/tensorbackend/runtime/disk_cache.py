"""Machine code kept between processes.

An entry is one file, named by the hash of its key, that holds a checksum and then the bytes. The cache never raises:
a race, a damaged entry or a folder that cannot be used costs a rebuild.
"""

from __future__ import annotations

import hashlib
import os
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_MAX_BYTES = 256 << 20
_SUFFIX = ".kernel"
_BLOCK_BYTES = 4096
# Listing a full folder takes longer than building a kernel, so only one write in so many does it.
_TRIM_EVERY = 64


def cache_directory() -> Path:
    """`TENSORBACKEND_CACHE_DIR`, else the user's cache folder. It may not exist yet."""
    named = os.environ.get("TENSORBACKEND_CACHE_DIR")
    if named:
        return Path(named)
    import platformdirs  # The first kernel waits for every module that is loaded.

    return platformdirs.user_cache_path("tensorbackend")


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """What `build()` gave for `key`, in this process or another. The key must name all that the bytes depend on."""
    content = _look_up(key)
    if content is None:
        _store(key, content := build())
    return content


def _look_up(key: str) -> bytes | None:
    name, path = _entry(key)
    if path is None:
        return None
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    checksum, content = entry[: len(name)], entry[len(name) :]
    if checksum != _checksum(name, content):
        return None
    with suppress(OSError):
        path.touch()
    return content


def _store(key: str, content: bytes) -> None:
    name, path = _entry(key)
    if path is not None:
        with suppress(OSError):
            _write_atomically(path, _checksum(name, content) + content)
            if name[0] % _TRIM_EVERY == 0:
                _trim(path.parent)


def _entry(key: str) -> tuple[bytes, Path | None]:
    name, folder = hashlib.sha256(key.encode()).digest(), _private_folder()
    return name, folder and folder / (name.hex() + _SUFFIX)


def _checksum(name: bytes, content: bytes) -> bytes:
    # With the name in it, a whole entry under the wrong name is refused too.
    return hashlib.sha256(name + content).digest()


def _private_folder() -> Path | None:
    """The folder of entries, or None if it cannot be made or others may write to it: its contents get executed."""
    try:
        root = cache_directory()
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = root / "kernels"
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    except (OSError, RuntimeError):  # The second means that there is no home folder.
        return None
    is_shared = os.name == "posix" and (status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))
    return None if is_shared else folder


def _write_atomically(path: Path, content: bytes) -> None:
    descriptor, partial = tempfile.mkstemp(_SUFFIX, "partial-", path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


def _trim(folder: Path) -> None:
    """Remove the entries used longest ago until the rest fit."""
    entries = []
    for path in folder.glob("*" + _SUFFIX):
        with suppress(OSError):
            status = path.stat()
            entries.append((status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES), path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > _MAX_BYTES:
            path.unlink(missing_ok=True)
