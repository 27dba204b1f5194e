import itertools
import json
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from deployment_toys import drive

from sb3_constraints import Controller, Limit
from sb3_constraints.core.errors import InputError, UserError
from sb3_constraints.deployment.bundle import read_bundle, write_bundle

FORMAT_1 = Path(__file__).parents[1] / "data/format-1/bundle"
OLD, NEW = {"policy": b"old policy", "shield": b"old shield"}, {"policy": b"new policy", "shield": b"new shield"}


def test_a_bundle_of_format_1_opens_whole():
    controller = Controller.load(FORMAT_1)
    assert controller.cost_limit == {"heat": Limit(12), "shield_correction": Limit(2)}
    assert (controller.about["env"], controller.about["evaluation"]["verdict"]) == ("Cart-v0", "infeasible")
    # What the release that saved it computed from its two files.
    np.testing.assert_allclose(controller.act([0.3, 0.02]), [0.7183211], atol=1e-6)
    assert controller.shield.predict([1, 0], [1])[0] == pytest.approx(1.15, abs=0.01)
    assert 1.2 < drive(controller).max() <= 1.5 < drive(Controller.load(FORMAT_1, shield=False)).max()


def edit(folder, **changes):
    record = json.loads((folder / "bundle.json").read_text()) | changes
    (folder / "bundle.json").write_text(json.dumps({key: value for key, value in record.items() if value is not ...}))


def cut(path):
    path.write_bytes(path.read_bytes()[:500])


DAMAGE = {
    "no shield": lambda folder: (folder / "shield.npz").unlink(),
    "no policy": lambda folder: (folder / "policy.onnx").unlink(),
    "no record": lambda folder: (folder / "bundle.json").unlink(),
    "cut shield": lambda folder: cut(folder / "shield.npz"),
    "cut policy": lambda folder: cut(folder / "policy.onnx"),
    "cut record": lambda folder: cut(folder / "bundle.json"),
    "unlisted shield": lambda folder: edit(folder, shield=None),
    "no limits": lambda folder: edit(folder, cost_limit=...),
    "no wrappers": lambda folder: edit(folder, other_wrappers=...),
    "other inputs": lambda folder: edit(folder, inputs={}),
    "no checksums": lambda folder: edit(folder, format=2, sha256=...),
    "newer": lambda folder: edit(folder, format=99),
}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_bundle_is_an_error(damage, version, tmp_path):
    shutil.copytree(FORMAT_1, folder := tmp_path / "b")
    if version == 2:
        Controller.load(folder).save(folder)
    damage(folder)
    with pytest.raises(UserError, match=r"is damaged|not a bundle|newer"):
        Controller.load(folder)


@pytest.mark.parametrize("name", ["policy.onnx", "shield.npz", "bundle.json"])
def test_files_of_two_saves_are_an_error(name, tmp_path):
    write_bundle(tmp_path / "old", {}, OLD)
    write_bundle(tmp_path / "new", {}, NEW)
    shutil.copy(tmp_path / "old" / name, tmp_path / "new")
    with pytest.raises(InputError, match="another save"):
        read_bundle(tmp_path / "new")


@pytest.mark.parametrize("new", [NEW, {"policy": NEW["policy"]}], ids=["shielded", "unshielded"])
def test_a_save_that_stops_at_any_step_leaves_one_whole_bundle(new, tmp_path, monkeypatch):
    replace, outcomes = Path.replace, []
    for last_step in range(6):
        write_bundle(tmp_path, {"env": "old"}, OLD)
        (tmp_path / "notes.txt").touch()
        assert {path.name for path in tmp_path.iterdir()} == {"bundle.json", "policy.onnx", "shield.npz", "notes.txt"}

        def replace_and_stop(path, target, steps=itertools.count(), last_step=last_step):  # noqa: B008
            replace(path, target)
            if next(steps) == last_step:
                raise KeyboardInterrupt

        with monkeypatch.context() as patches, suppress(KeyboardInterrupt):
            patches.setattr(Path, "replace", replace_and_stop)
            write_bundle(tmp_path, {"env": "new"}, new)
        outcomes.append(read_bundle(tmp_path))
    assert all(outcome in (({"env": "old"}, OLD), ({"env": "new"}, new)) for outcome in outcomes)
    assert (outcomes[0][1], outcomes[-1][1]) == (OLD, new)
    assert (tmp_path / "shield.npz").exists() == ("shield" in new)


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "policy.onnx").write_bytes(b"someone's")
    for folder in (tmp_path, tmp_path / "policy.onnx"):
        with pytest.raises(InputError, match="other files"):
            write_bundle(folder, {}, NEW)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"someone's"]


@pytest.mark.parametrize("about", [{"format": 7}, {"cost_limit": 99}, {"score": np.float32(1)}])
def test_entries_that_would_spoil_the_record_are_refused(about, tmp_path):
    with pytest.raises(InputError):
        Controller.load(FORMAT_1).save(tmp_path, about)
    assert not any(tmp_path.iterdir())
