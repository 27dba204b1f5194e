"""The saved form of shields: a versioned ``.npz`` of plain arrays with a JSON header. It holds no pickle."""

import io
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sb3_constraints.core.errors import InputError, UserError
from sb3_constraints.core.files import check_format
from sb3_constraints.shield.model.memory import Memory, ellipsoid_around, trim_outliers

FORMAT = "sb3-constraints shield"
VERSION = 3  # 2 had no constraints on the action, and no forecast


class ShieldStateError(UserError, RuntimeError):
    """A saved shield is damaged, or does not belong to this env. Not a ValueError, which rl-zoo's tuning hides."""


class Snapshot(NamedTuple):
    """One shield."""

    settings: dict[str, Any]  # spaces, constraint and options, as JSON holds them
    arrays: dict[str, Any]  # what it has learned: nested dicts of arrays


def _flatten(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, np.ndarray]]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}/{name}")
        else:
            yield f"{prefix}/{name}", value


def pack(snapshots: Sequence[Snapshot]) -> bytes:
    """The bytes for one shield, or for the separate shields of several envs."""
    header = {"format": FORMAT, "version": VERSION, "shields": [snapshot.settings for snapshot in snapshots]}
    arrays: dict[str, Any] = {"header": np.frombuffer(json.dumps(header).encode(), dtype=np.uint8)}
    for index, snapshot in enumerate(snapshots):
        arrays.update(_flatten(snapshot.arrays, str(index)))
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def unpack(state: bytes) -> list[Snapshot]:
    """The inverse of :func:`pack`. The archive's checksums catch damage."""
    try:
        with np.load(io.BytesIO(state), allow_pickle=False) as archive:
            header = json.loads(archive["header"].tobytes())
            if header["format"] != FORMAT or archive.zip.testzip():
                raise ValueError("wrong format or checksum")
            check_format(header["version"], VERSION, "This shield")
            trees: dict[str, Any] = {}
            for path in archive.files:
                *branches, leaf = path.split("/")
                node = trees
                for branch in branches:
                    node = node.setdefault(branch, {})
                node[leaf] = archive[path]
        shields = [{"action_constraint": [], **settings} for settings in header["shields"]]
        snapshots = [
            Snapshot(each, trees[str(index)] if each["constraint"] else {}) for index, each in enumerate(shields)
        ]
        return [_from_format_1(each) for each in snapshots] if header["version"] == 1 else snapshots
    except InputError as error:
        raise ShieldStateError(str(error)) from None
    except Exception as error:  # zipfile and NumPy report damage under a dozen types
        raise damaged(error) from error


def _from_format_1(snapshot: Snapshot) -> Snapshot:
    """Format 1 had no history, so its model is one that needs none, and it overruled a policy as soon as it could."""
    settings, arrays = snapshot
    (n_envs, n), count = arrays["residuals"]["levels"].shape, int(arrays["memory"]["count"])
    rows, envs = arrays["memory"]["rows"], Memory(1)
    envs.add(np.arange(count)[:, None] % n_envs)  # the envs took turns
    arrays["memory"]["rows"] = np.hstack([rows, envs.rows])
    summary = arrays.get("dynamics", {}).get("summary")
    arrays["clock"] = np.r_[arrays["clock"], 0, summary is not None or settings["options"]["model"] is not None]
    if summary is not None:
        spread, m = summary["spread"], len(summary["trim"])
        summary["slopes"] = summary["slopes"] * spread[:, None] / np.r_[spread, np.ones(m)]
        summary.update(timing=np.ones((m, n)), excitation=np.ones(m), evidence=np.full(n, np.inf))
        summary["coverage"] = np.zeros((n + m, n + m + 1))
        if settings["options"]["model"] is None:
            summary["coverage"] = ellipsoid_around(trim_outliers(rows[:, :n])[0], rows[:, n : n + m])
    return snapshot


def damaged(error: Exception) -> ShieldStateError:
    """The error for a state that cannot be read."""
    return ShieldStateError(
        f"The shield's saved state is damaged, or is not a shield ({type(error).__name__}). Use an earlier copy."
    )
