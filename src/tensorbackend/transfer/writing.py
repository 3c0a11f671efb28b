"""Writing a file so that a failure loses nothing."""

from __future__ import annotations

import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO


def whole_file(path: Path) -> AbstractContextManager[IO[bytes]]:
    """A seekable file whose contents reach `path` only once they are complete."""
    try:
        old = path.stat()
    except FileNotFoundError:
        return _replacing(path, None)
    return _replacing(path, old) if stat.S_ISREG(old.st_mode) and not _is_descriptor(path) else _streaming(path)


def _is_descriptor(path: Path) -> bool:
    """Whether `path` names a file that is open already, as /dev/stdout does. Its holder would never see a new one."""
    if path.parent.resolve() == Path("/dev/fd").resolve():
        return True
    return path.is_symlink() and _is_descriptor(path.parent / path.readlink())


@contextmanager
def _streaming(path: Path) -> Iterator[IO[bytes]]:
    # It is opened first, so that after a failure a pipe's reader gets an end of file and does not wait for ever.
    with path.open("ab") as stream, tempfile.TemporaryFile() as draft:
        yield draft
        draft.seek(0)
        shutil.copyfileobj(draft, stream)


@contextmanager
def _replacing(path: Path, old: os.stat_result | None) -> Iterator[IO[bytes]]:
    if old is not None:
        # A rename asks only the directory for permission, and would replace a file that is write-protected.
        os.close(os.open(path, os.O_WRONLY))
    target = path.resolve()
    draft = target.with_name(f".{target.name[:100]}.{secrets.token_hex(6)}.tmp")
    try:
        file = draft.open("x+b")
    except OSError as error:
        raise OSError(error.errno, f"cannot create a file in {target.parent}: {error.strerror}", str(path)) from None
    try:
        with file:
            if old is not None:
                _copy_access(old, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _copy_access(old: os.stat_result, draft: Path) -> None:
    # One at a time: anyone may choose among their own groups, but only root may give a file away.
    for owner, group in [(-1, old.st_gid), (old.st_uid, -1)] if hasattr(os, "chown") else []:
        with suppress(OSError):
            os.chown(draft, owner, group)
    draft.chmod(stat.S_IMODE(old.st_mode))
