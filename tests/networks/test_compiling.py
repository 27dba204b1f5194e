import importlib
import sys

import numba
import pytest

from sb3_constraints.networks import compiling

HEADER = "from sb3_constraints.networks.compiling import compiled\n"


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Import a kernel as a new process would. Gives its answer, and whether it came from the cache."""
    (tmp_path / "toy_constant.py").write_text("SHIFT = 1\n")
    (tmp_path / "toy_callee.py").write_text(f"{HEADER}@compiled\ndef scale(x):\n    return 2 * x\n")
    (tmp_path / "toy_kernel.py").write_text(
        f"{HEADER}from toy_callee import scale\nfrom toy_constant import SHIFT\n"
        "@compiled\ndef kernel(x):\n    return scale(x) + SHIFT\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))

    def start(after_import=lambda: None):
        kernel = importlib.import_module("toy_kernel").kernel
        after_import()
        answer = kernel(10)
        for name in ("toy_constant", "toy_callee", "toy_kernel"):
            del sys.modules[name]
        return answer, bool(kernel.stats.cache_hits)

    return start


def test_the_second_start_is_served_by_the_cache(start):
    assert [start(), start()] == [(21, False), (21, True)]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:999] + bytes([data[999] ^ 1]) + data[1000:],
    ],
)
def test_a_damaged_cache_is_mended(start, tmp_path, damage):
    start()
    for path in (tmp_path / "cache").rglob("*.kernel"):
        path.write_bytes(damage(path.read_bytes()))
    assert [start(), start()] == [(21, False), (21, True)]


def test_a_file_that_can_be_neither_read_nor_replaced_costs_only_time(start, tmp_path):
    start()
    for path in list((tmp_path / "cache").rglob("*.kernel")):
        path.unlink()
        path.mkdir()
    assert [start(), start()] == [(21, False), (21, False)]


def test_no_writable_folder_costs_only_time(start, monkeypatch):
    def refuse(*args, **kwargs):
        raise PermissionError

    monkeypatch.setattr("tempfile.TemporaryFile", refuse)  # how Numba tries a folder
    monkeypatch.setattr(compiling, "atomic_write", lambda path: pytest.fail("A folder was found"))
    assert [start(), start()] == [(21, False), (21, False)]


@pytest.mark.parametrize(("module", "old", "new", "answer"), [("callee", "2", "3", 31), ("constant", "1", "5", 25)])
def test_a_change_in_another_module_is_noticed(start, tmp_path, module, old, new, answer):
    start()
    path = tmp_path / f"toy_{module}.py"
    path.write_text(path.read_text().replace(f" {old}", f" {new}"))
    assert start() == (answer, False)


def test_a_change_between_import_and_first_call_does_not_leave_old_code_in_the_cache(start, tmp_path):
    path = tmp_path / "toy_callee.py"
    assert start(lambda: path.write_text(path.read_text().replace(" 2", " 3"))) == (21, False)
    assert start() == (31, False)
