"""Stopping training between two steps on Ctrl-C or SIGTERM, while everything can still be saved."""

import atexit
import multiprocessing
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import gymnasium as gym
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import SubprocVecEnv


class StopOnSignal(BaseCallback):
    """Ends training at the step after a signal. A second signal quits at once."""

    requested = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Take over the signals inside this block."""
        signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        earlier = {number: signal.signal(number, self._request) for number in signals}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def _request(self, number: int, frame: Any) -> None:
        if self.requested:
            sys.exit(128 + number)
        self.requested = True

    def _on_step(self) -> bool:
        return not self.requested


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
    def outlive_once(number: int, frame: Any) -> None:
        signal.signal(number, signal.SIG_DFL)

    signal.signal(signal.SIGINT, outlive_once)
    signal.signal(signal.SIGTERM, outlive_once)
    return make()
