"""The outside of a saved file: a ZIP archive of one JSON manifest and some .npy arrays, ending in its own hash."""

from __future__ import annotations

import hashlib
import json
import math
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from tensorbackend.errors import FormatError, UnsupportedError
from tensorbackend.program.dtypes import is_supported
from tensorbackend.program.spec import check_addressable
from tensorbackend.transfer.writing import whole_file

VERSION = 2
MOST_MANIFEST_BYTES = 256 * 2**20

_MANIFEST = "manifest.json"
_HASH_LENGTH = 64
_CHUNK = 2**20


def write_container(path: Path, content: Any, arrays: Sequence[np.ndarray]) -> None:
    manifest = json.dumps({"format": "tensorbackend", "version": VERSION, "content": content}, allow_nan=False).encode()
    if len(manifest) > MOST_MANIFEST_BYTES:
        raise UnsupportedError(
            f"the manifest takes {len(manifest)} bytes; the limit is {MOST_MANIFEST_BYTES}", phase="run"
        )
    with whole_file(path) as file:
        with zipfile.ZipFile(file, "w") as archive:
            # A bare ZipInfo has a fixed date, so equal contents give equal files.
            archive.writestr(zipfile.ZipInfo(_MANIFEST), manifest)
            for number, array in enumerate(arrays):
                with archive.open(zipfile.ZipInfo(f"{number}.npy"), "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, version=(1, 0), allow_pickle=False)
            archive.comment = b"0" * _HASH_LENGTH
        digest = _hash_before_end(file)
        file.write(digest)


class Container:
    """A file being read. Nothing larger than the file is allocated for it."""

    def __init__(self, file: IO[bytes]) -> None:
        length = file.seek(0, os.SEEK_END)
        self._archive = zipfile.ZipFile(file)
        members = self._archive.infolist()
        if any(m.compress_type != zipfile.ZIP_STORED or m.compress_size != m.file_size for m in members):
            raise FormatError("its members must be stored, not compressed")
        if (declared := sum(member.file_size for member in members)) > length:
            raise FormatError(f"it declares {declared} bytes but has {length}")
        if (declared := self._archive.getinfo(_MANIFEST).file_size) > MOST_MANIFEST_BYTES:
            raise FormatError(f"its manifest takes {declared} bytes; the limit is {MOST_MANIFEST_BYTES}")
        manifest = json.loads(self._archive.read(_MANIFEST))
        if manifest["format"] != "tensorbackend":
            raise FormatError("it is not a tensorbackend file")
        # The version comes first: a later one may be hashed in another way.
        self.version = manifest["version"]
        if self.version not in range(1, VERSION + 1):
            raise FormatError(
                f"it has format version {self.version!r}, and this release reads versions up to {VERSION}. "
                "Upgrade tensorbackend"
            )
        if _hash_before_end(file) != file.read():
            raise FormatError("its checksum is wrong: it was cut short or altered")
        self.content = manifest["content"]
        self._arrays: dict[int, np.ndarray] = {}

    def array(self, number: int) -> np.ndarray:
        if number not in self._arrays:
            info = self._archive.getinfo(f"{number:d}.npy")
            with self._archive.open(info) as member:
                np.lib.format.read_magic(member)
                shape, _, dtype = np.lib.format.read_array_header_1_0(member)
                if not is_supported(dtype) or any(length < 0 for length in shape):
                    raise FormatError(f"array {number} is {dtype}{list(shape)}")
                check_addressable(list(shape), dtype, shape)
                if (needed := math.prod(shape) * dtype.itemsize) != (held := info.file_size - member.tell()):
                    raise FormatError(f"array {number} declares {needed} bytes but has {held}")
                member.seek(0)
                self._arrays[number] = np.lib.format.read_array(member, allow_pickle=False)
        return self._arrays[number]


def _hash_before_end(file: IO[bytes]) -> bytes:
    """The SHA-256 of all but the place kept for it, where the file is left."""
    left = file.seek(0, os.SEEK_END) - _HASH_LENGTH
    file.seek(0)
    digest = hashlib.sha256()
    while left > 0 and (chunk := file.read(min(left, _CHUNK))):
        digest.update(chunk)
        left -= len(chunk)
    return digest.hexdigest().encode()
