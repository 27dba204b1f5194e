"""How every kernel is compiled and cached."""

import hashlib
import inspect
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core.caching import CompileResultCacheImpl, NullCache
from numba.core.serialize import dumps

from sb3_constraints.core.files import atomic_write

# By path, as each was when it was imported. An upgrade may change the file before its kernels are first called.
_IMPORTED_SOURCES = {__file__: Path(__file__).read_bytes()}


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile with Numba on first use, and cache the result on disk."""
    # Sums may be reordered, so that they vectorise; NaN and infinity keep their meaning.
    kernel: Any = numba.njit(fastmath={"reassoc", "contract", "arcp"}, error_model="numpy")(function)
    kernel._cache = _CheckedCache(function)
    _IMPORTED_SOURCES[function.__code__.co_filename] = Path(function.__code__.co_filename).read_bytes()
    return kernel


class _CheckedCache(NullCache):
    """A file for each signature, in Numba's folder, that is used only if it is whole and made from today's sources.

    Numba's own cache raises on a cut file or a full disk, runs damaged machine code, and does not notice when a
    kernel or constant from another module has changed.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        target_context.refresh()
        with suppress(OSError, RuntimeError):  # Numba raises the second if no folder is writable
            store = CompileResultCacheImpl(self._function)
            checksum, _, payload = self._path(store, sig, target_context.codegen()).read_bytes().partition(b"\n")
            if checksum == self._checksum(sig, payload):
                return store.rebuild(target_context, pickle.loads(payload))
        return None

    def save_overload(self, sig: Any, result: Any) -> None:
        with suppress(OSError, RuntimeError):
            store = CompileResultCacheImpl(self._function)
            if store.check_cachable(result):
                payload = dumps(store.reduce(result))
                with atomic_write(self._path(store, sig, result.codegen)) as file:
                    file.write(self._checksum(sig, payload) + b"\n" + payload)

    def _path(self, store: Any, sig: Any, codegen: Any) -> Path:
        variant = hashlib.sha256(repr((sig, codegen.magic_tuple())).encode()).hexdigest()[:16]
        name = f"{self._function.__module__}.{self._function.__name__}.{sys.implementation.cache_tag}.{variant}.kernel"
        return Path(store.locator.get_cache_path(), name)

    def _checksum(self, sig: Any, payload: bytes) -> bytes:
        setting = repr((numba.__version__, np.__version__, [getattr(argument, "fields", ()) for argument in sig]))
        parts = [setting.encode(), _IMPORTED_SOURCES[__file__], *_sources(self._function, set()), payload]
        return hashlib.sha256(b"".join(parts)).hexdigest().encode()


def _sources(function: Any, seen: set[Any]) -> Iterator[bytes]:
    """What a kernel's machine code is made from: its file, the constants that it reads, and its callees' likewise."""
    seen.add(function)
    path = function.__code__.co_filename
    yield _IMPORTED_SOURCES.get(path) or Path(path).read_bytes()
    names, package = function.__code__.co_names, function.__module__.partition(".")[0]
    modules = [value for value in map(function.__globals__.get, names) if inspect.ismodule(value)]
    scopes = [function.__globals__, *(vars(module) for module in modules if module.__name__.startswith(package))]
    value: Any
    for value in (scope.get(name) for scope in scopes for name in names):
        if isinstance(value, int | float | tuple | np.number):
            yield repr(value).encode()
        elif numba.extending.is_jitted(value) and value.py_func not in seen:
            yield from _sources(value.py_func, seen)
