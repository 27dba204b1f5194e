"""A bundle's folder: ``bundle.json``, and the files that it vouches for by their checksums.

A save puts its files beside the old ones under staging names, replaces ``bundle.json`` in one step, and then renames
them. Reading accepts either name, so a kill at any moment leaves the old bundle or the new one.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sb3_constraints.core.errors import InputError
from sb3_constraints.core.files import atomic_write, check_format

FORMAT_VERSION = 2  # format 1 has no checksums
MANIFEST = "bundle.json"
FILES = {"policy": "policy.onnx", "shield": "shield.npz"}


def write_bundle(folder: Path, record: Mapping[str, Any], contents: Mapping[str, bytes], about: Any = ()) -> None:
    """Write ``record`` and the ``contents`` of each of ``FILES`` that there is. Other files in a bundle are kept.

    :param about: the user's own entries for the record
    """
    if not (folder / MANIFEST).exists() and folder.exists() and (folder.is_file() or any(folder.glob("[!.]*"))):
        raise InputError(f"{folder} holds other files than a bundle's. Name a new folder.")
    checksums = {part: _checksum(content) for part, content in contents.items()}
    names = {part: name if part in contents else None for part, name in FILES.items()}
    own = {"format": FORMAT_VERSION, **record, **names, "sha256": checksums}
    if taken := own.keys() & about:
        raise InputError(f"{MANIFEST} has its own entry {', '.join(sorted(taken))}. Give yours another name.")
    try:
        manifest = json.dumps(own | dict(about), indent=2)
    except TypeError as error:
        raise InputError(f"`about` must hold plain numbers, text, lists and dicts. {error}.") from error
    for part, content in contents.items():
        with atomic_write(_staged(folder, part, checksums[part])) as file:
            file.write(content)
    with atomic_write(folder / MANIFEST) as file:
        file.write(manifest.encode())
    for part, name in FILES.items():
        if part in contents:
            _staged(folder, part, checksums[part]).replace(folder / name)
        else:
            (folder / name).unlink(missing_ok=True)
        for abandoned in folder.glob(f".{name}.*.staged"):
            abandoned.unlink()


def read_bundle(folder: Path) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The inverse of :func:`write_bundle`. Raises unless all files are there, and come from one save."""
    if not (folder / MANIFEST).is_file():
        raise InputError(
            f"{folder} is not a bundle: it has no {MANIFEST}. Name a folder that `sb3-constraints export` or "
            "Controller.save wrote. For a model's zip, use Controller.from_model."
        )
    try:
        record = dict(json.loads((folder / MANIFEST).read_bytes()))
    except (ValueError, TypeError) as error:
        raise damaged(folder, f"{MANIFEST} cannot be read") from error
    version = record.pop("format", None)
    check_format(version, FORMAT_VERSION, folder / MANIFEST)
    checksums, contents = record.pop("sha256", None), {}
    if version > 1 and not isinstance(checksums, dict):
        raise damaged(folder, f"{MANIFEST} has no checksums")
    for part, name in FILES.items():
        checksum = checksums.get(part) if checksums else None
        if record.pop(part, None) is None and part != "policy":
            if checksum or (version == 1 and (folder / name).exists()):
                raise damaged(folder, f"{MANIFEST} does not list its {name}")
            continue
        staged = _staged(folder, part, checksum)
        path = staged if staged.is_file() else folder / name
        if not path.is_file():
            raise damaged(folder, f"{name} is missing")
        contents[part] = path.read_bytes()
        if version > 1 and _checksum(contents[part]) != checksum:
            raise damaged(folder, f"{name} was changed, or comes from another save")
    return record, contents


def damaged(folder: Path, fault: str) -> InputError:
    """The error for a bundle that is not whole."""
    return InputError(f"The bundle {folder} is damaged: {fault}. Copy the whole folder again, or export it anew.")


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _staged(folder: Path, part: str, checksum: object) -> Path:
    return folder / f".{FILES[part]}.{checksum}.staged"
