"""Stopping training between two steps on Ctrl-C or SIGTERM, while everything can still be saved."""

import atexit
import multiprocessing
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import SubprocVecEnv

_ECHO_SECONDS = 1.0  # launchers such as `timeout` deliver one signal twice: to the process, and to its group


def _handler(request_stop: Callable[[], None]) -> Callable[[int, Any], None]:
    times: list[float] = []

    def handle(number: int, frame: Any) -> None:
        times.append(time.monotonic())
        if times[-1] - times[0] > _ECHO_SECONDS:
            raise KeyboardInterrupt
        request_stop()

    return handle


@contextmanager
def on_signal(request_stop: Callable[[], None]) -> Iterator[None]:
    """Inside this block, Ctrl-C or SIGTERM calls the function. A later signal raises ``KeyboardInterrupt``."""
    handle = _handler(request_stop)
    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, handle) for number in signals}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


class SteadySubprocVecEnv(SubprocVecEnv):
    """Its workers outlive a signal to the whole process group, since they may hold shields that are yet to be saved."""

    def __init__(self, env_fns: list[Callable[[], gym.Env]]) -> None:
        if "forkserver" in multiprocessing.get_all_start_methods():
            multiprocessing.set_forkserver_preload([__name__])  # torch is then imported once, not by every worker
        self.processes = []
        atexit.register(self._kill)  # Python would send them one SIGTERM, and then wait for ever
        super().__init__([partial(_make_in_worker, make) for make in env_fns])

    def close(self) -> None:
        try:
            super().close()
        except (EOFError, OSError):  # one worker has died
            self._kill()
        atexit.unregister(self._kill)

    def _kill(self) -> None:
        for process in self.processes:
            process.kill()


def _make_in_worker(make: Callable[[], gym.Env]) -> gym.Env:
    outlive = _handler(lambda: None)
    signal.signal(signal.SIGINT, outlive)
    signal.signal(signal.SIGTERM, outlive)
    return make()
