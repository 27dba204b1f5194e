"""Writing files so that an interruption loses nothing, and checking their format versions."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from sb3_constraints.core.errors import InputError


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a binary file that takes the place of ``path`` only once the block has finished."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def check_format(version: object, newest: int, what: object) -> None:
    """Raise unless this release, which writes the format ``newest``, can read a file of the format ``version``."""
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{what} is damaged: its format version is {version!r}. Restore it from a copy.")
    if version > newest:
        raise InputError(f"{what} was saved by a newer sb3-constraints. Upgrade the package to read it.")
