"""`save` and `load`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from tensorbackend.errors import FormatError


def save(path: str | os.PathLike[str], obj: Any) -> None:
    """Write a program, or any nesting of programs, snapshots, arrays, numbers and strings.

    An existing file is replaced only once the new one is complete. A pipe or a device is written to.
    """
    # Imported here so that `import tensorbackend` does not pay for ZIP and JSON.
    from tensorbackend.transfer.container import write_container
    from tensorbackend.transfer.encoding import Encoder

    encoder = Encoder()
    write_container(Path(path), encoder.encode(obj), encoder.arrays)


def load(path: str | os.PathLike[str]) -> Any:
    """What `save` wrote, with arrays as NumPy's. Raises `FormatError` for a file that is damaged or too new.

    No code in the file runs and nothing that it names is imported, so define a program's extension ops first.
    """
    from tensorbackend.transfer.container import Container
    from tensorbackend.transfer.decoding import Decoder

    with Path(path).open("rb") as file:
        try:
            container = Container(file)
            return Decoder(container).decode(container.content)
        except MemoryError:
            raise
        except FormatError as error:
            raise FormatError(f"cannot load {path}: {error}.") from None
        except Exception as error:
            # Whatever a parser or an op's own checks make of bad bytes, the caller's problem is the file.
            raise FormatError(
                f"cannot load {path}: it is damaged or not ours ({type(error).__name__}: {error})."
            ) from error
