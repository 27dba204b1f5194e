"""Choosing between the tuned path and SB3's own code, and with that between the CPU and a GPU."""

from typing import Any

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm

# Torch takes about a millisecond to dispatch one update, on any device. In that time one core does the forward and
# backward passes of about this many weights × samples, so below it a GPU cannot win.
_LARGEST_CPU_UPDATE = 2e7


class TunedMixin(BaseAlgorithm):
    """What every learner with a tuned path shares.

    :param fast: pass False to always run SB3's own code
    """

    batch_size: Any

    def __init__(self, *args: Any, device: th.device | str = "auto", fast: bool = True, **kwargs: Any) -> None:
        self.fast = fast
        self._device_is_auto = device == "auto"
        super().__init__(*args, device=device, **kwargs)  # type: ignore[misc]

    @property
    def code_path(self) -> str:
        """``"numpy"`` on the tuned path, or else ``"sb3"`` with the reason."""
        reason = self._why_barred() or self._why_not_tuned()
        return "numpy" if reason is None else f"sb3: {reason}"

    def _why_barred(self) -> str | None:
        """A reason that holds whatever the policy is."""
        classes = type(self).__mro__
        for parent in classes[classes.index(TunedMixin) + 1 :]:
            is_users = parent.__module__.partition(".")[0] not in ("stable_baselines3", "sb3_contrib")
            if is_users and not vars(parent).keys().isdisjoint(("predict", "collect_rollouts", "train")):
                return f"its parent {parent.__name__} has methods of its own"
        return None if self.fast else "fast=False"

    def _why_not_tuned(self) -> str | None:
        """Asked afresh at each use, because users and callbacks may change the model at any time."""
        raise NotImplementedError

    def _update_size(self) -> float:
        """Weights × samples in one gradient step."""
        batch_size = self.batch_size or self.n_envs * self.n_steps  # type: ignore[attr-defined]
        return batch_size * sum(parameter.numel() for parameter in self.policy.parameters())

    def _setup_model(self) -> None:
        if self._device_is_auto and self.device.type != "cpu" and not self._why_barred():
            # Only the finished policy shows whether it is a stock one, and how large.
            gpu, self.device = self.device, th.device("cpu")
            super()._setup_model()  # type: ignore[safe-super]
            if self._update_size() <= _LARGEST_CPU_UPDATE and self._why_not_tuned() is None:
                if self.verbose >= 1:
                    print(f"Using cpu device instead: this small network is faster there. device='{gpu}' overrides.")
                return
            self.device = gpu
        super()._setup_model()  # type: ignore[safe-super]

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_device_is_auto"]
