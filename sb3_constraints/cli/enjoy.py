"""``sb3-constraints enjoy``."""

import inspect
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from rl_zoo3.utils import get_model_path
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_constraints.cli.zoo import read_common_flags, run_script
from sb3_constraints.core.costs import CostLedger
from sb3_constraints.wrappers.shield_state import frozen_shield
from sb3_constraints.zoo.checkpoint import Checkpoint


def enjoy(zoo_flags: list[str], zoo_help: bool) -> int:
    """Run the zoo's enjoy script on the env, statistics and shield that belong to the chosen model."""
    flags = [*zoo_flags, *(["--help"] if zoo_help else [])]
    algo = read_common_flags(flags).algo
    player = _Player()
    run_script(
        "enjoy",
        ["--algo", algo, "--folder", "logs", *flags],
        get_model_path=player.find,
        create_test_env=player.make_env,
        ALGOS={algo: player},
    )
    return 0


class _Player:
    """Answers the script's three requests in turn: for the model's path, for the env and for the model."""

    def find(self, *args: Any) -> tuple[str, str, str]:
        try:
            found = get_model_path(*args)
        except (AssertionError, ValueError) as error:  # on which the zoo may try to download a model
            raise FileNotFoundError(f"{error}. Check -f, --algo, --env and --exp-id.") from error
        self._checkpoint = Checkpoint(Path(found[1]))
        self._env_class = self._checkpoint.import_env()
        return found

    def make_env(
        self, env_id: str, n_envs: int, seed: int, should_render: bool, log_dir: str | None, env_kwargs: Any, **_: Any
    ) -> VecEnv:
        metadata = getattr(self._env_class, "metadata", {"render_modes": ["human"]})
        if should_render and "human" not in metadata.get("render_modes", []):
            print(f"{env_id} has no window to show, so only its episodes are printed.")
            should_render = False
        env = self._checkpoint.make_env(n_envs, seed, env_kwargs, should_render, log_dir)
        self._env = _Stage(env, self._checkpoint.run["cost_mode"], self._checkpoint.run["cost_limit"])
        return self._env

    def load(self, *args: Any, **kwargs: Any) -> "_Player":
        takes_masks = "action_masks" in inspect.signature(self._checkpoint.model.predict).parameters
        self._masked = takes_masks and self._env.has_attr("action_masks")
        return self

    def predict(self, obs: Any, **kwargs: Any) -> Any:
        if self._masked:
            kwargs["action_masks"] = np.stack(self._env.env_method("action_masks"))
        return self._checkpoint.model.predict(obs, **kwargs)


class _Stage(VecEnvWrapper):
    """Prints each episode's costs, and keeps the shield's model frozen."""

    def __init__(self, venv: VecEnv, modes: dict[str, str], limits: dict[str, float]) -> None:
        super().__init__(venv)
        self._ledger = CostLedger(modes, venv.num_envs)
        self._limits = limits
        self._while_open = ExitStack()
        self._while_open.enter_context(frozen_shield(venv))

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, dones, infos = self.venv.step_wait()
        self._ledger.record(infos, rewards, dones)
        for key, costs in self._ledger.take().episode_costs.items():
            for cost in costs:
                print(f"Episode {key}: {cost:.4g} (limit {self._limits[key]:g})")
        return obs, rewards, dones, infos

    def render(self, mode: str | None = None) -> np.ndarray | None:
        return super().render(mode) if self.render_mode else None

    def close(self) -> None:
        self._while_open.close()
        super().close()
