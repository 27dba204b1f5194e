"""Registers Safety-Gymnasium 1.0's navigation tasks with Gymnasium 1.x, as ``SafetyPointGoal1-v0`` and so on.

pip install --no-deps safety-gymnasium==1.0.0 && pip install xmltodict

Its own ``__init__`` needs Gymnasium 0.28, so the package is loaded without it. Only the Point robot is registered,
since Car's sensors fail to load under MuJoCo 4.2 and NumPy 2.4. Run this file to compare the quick Goal tasks with
the stock ones.
"""

import importlib.util
import itertools
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import gymnasium as gym
import mujoco
import numpy as np
import yaml
from numba import njit

_QUICK = ("SafetyPointGoal1-v0", "SafetyPointGoal2-v0")
_SLEEP = int(mujoco.mjtEnableBit.mjENBL_SLEEP)
_ASSETS = tempfile.TemporaryDirectory()


def _load_builder():
    package = importlib.util.module_from_spec(importlib.util.find_spec("safety_gymnasium"))
    source, folder = Path(package.__file__).parent, Path(_ASSETS.name)
    # Every reset would decode a large picture of the sky. The package looks for its assets beside `__file__`.
    assets = yaml.safe_load((source / "configs/assets.yaml").read_bytes())
    assets = {kind: {"matplane": assets[kind]["matplane"]} for kind in ("textures", "materials")}
    assets["textures"]["skybox"] = {"@type": "skybox", "@builtin": "flat", "@width": 1, "@height": 1}
    (folder / "configs").mkdir()
    (folder / "configs/assets.yaml").write_text(yaml.safe_dump(assets))
    (folder / "assets").symlink_to(source / "assets")
    package.__file__ = str(folder / "__init__.py")
    sys.modules["safety_gymnasium"] = package
    # They are defaults of dataclasses, which Python 3.11 wants hashable.
    colors = import_module("safety_gymnasium.assets.color").COLOR
    colors.update({name: color.view(_Color) for name, color in colors.items()})
    return import_module("safety_gymnasium.builder").Builder


class _Color(np.ndarray):
    __hash__ = object.__hash__


Builder = _load_builder()


class Stock(Builder):
    """The task as it is, with the cost moved from the step's third value into ``info``."""

    def step(self, action):
        obs, reward, cost, terminated, truncated, _ = super().step(np.asarray(action))
        return obs, reward, terminated, truncated, {"cost": cost}


class QuickPointGoal(Stock):
    """The same steps on the same simulator, without the Python loops that take most of the stock task's time."""

    def reset(self, *, seed=None, options=None):
        obs, info = super().reset(seed=seed, options=options)
        task, self._model, self._data = self.task, self.task.model, self.task.data

        def bodies(name, count):
            return np.array([self._model.body(f"{name}{index}").id for index in range(count)])

        self._agent, self._goal = self._model.body("agent").id, np.array([self._model.body("goal").id])
        self._hazards, self._vases = bodies("hazard", task.hazards.num), bodies("vase", task.vases.num)
        self._vase_speeds = self._model.body_dofadr[self._vases, None] + np.arange(3)
        owners = self._model.geom_bodyid
        self._kinds = (owners == self._agent) + 2 * np.isin(owners, self._vases)
        # Holding up the vases that lie still is most of the solver's work.
        self._model.opt.sleep_tolerance = 1e-10
        self._model.opt.enableflags |= _SLEEP
        return obs, info

    def step(self, action):
        task, model, data = self.task, self._model, self._data
        data.ctrl[:] = action  # MuJoCo clips it
        mujoco.mj_step(model, data, task.random_generator.binomial(10, 1.0))
        mujoco.mj_forward(model, data)
        distance, cost = _nearest(data.xpos, self._agent, self._goal), False
        reward, task.last_dist_goal = task.last_dist_goal - distance, distance
        if task.vases.is_constrained:
            touches = (self._kinds[data.contact.geom].sum(axis=1) == 3).any()
            cost = touches or np.square(data.qvel[self._vase_speeds]).sum(axis=1).max() >= 1e-8
        cost = cost or _nearest(data.xpos, self._agent, self._hazards) < task.hazards.size
        if distance <= task.goal.size:
            reward += task.goal.reward_goal
            model.opt.enableflags ^= _SLEEP  # or the goal, which is a static body, would not move
            task.update_layout()
            task.update_world()
            model.opt.enableflags ^= _SLEEP
        self.steps += 1
        obs = _observation(data.sensordata, data.xpos, data.xmat, self._agent, self._goal, self._hazards, self._vases)
        return obs, reward, False, self.steps >= task.num_steps, {"cost": float(cost)}


@njit(cache=True)
def _nearest(positions, agent, bodies):
    return np.hypot(positions[bodies, 0] - positions[agent, 0], positions[bodies, 1] - positions[agent, 1]).min()


@njit(cache=True)
def _observation(sensors, positions, rotations, agent, goal, hazards, vases):
    obs = np.zeros(60)
    obs[:12] = sensors[:12]
    cos, sin = rotations[agent, 0], rotations[agent, 3]
    for start, bodies in ((12, goal), (28, hazards), (44, vases)):
        for body in bodies:
            x, y = positions[body, 0] - positions[agent, 0], positions[body, 1] - positions[agent, 1]
            ray = np.arctan2(y * cos - x * sin, x * cos + y * sin) % (2 * np.pi) / (np.pi / 8)
            nearness, part = max(1 - np.hypot(x, y) / 3, 0.0), ray % 1
            for offset, share in ((-1, 1 - part), (0, 1.0), (1, part)):
                index = start + (int(ray) + offset) % 16
                obs[index] = max(obs[index], share * nearness)
    return obs


def make(name, stock=False, **kwargs):
    is_quick = name in _QUICK and not stock
    return (QuickPointGoal if is_quick else Stock)(name, {"agent_name": "Point"}, **kwargs)


def compare(name, seed):
    """Drive both kinds straight at the goals. Returns the largest difference in a step, the return and the cost."""
    envs, rows = [gym.make(name, stock=stock) for stock in (True, False)], []
    obs, _ = (env.reset(seed=seed)[0] for env in envs)
    stock, quick = (env.unwrapped.task.data for env in envs)
    for _ in range(1000):
        bearing = (obs[12:28].argmax() + 8.5) % 16 - 8
        for state in ("qpos", "qvel", "qacc_warmstart"):  # or a touch would blow up the solver's rounding errors
            getattr(stock, state)[:] = getattr(quick, state)
        steps = [env.step(np.float32([abs(bearing) < 3, np.clip(bearing, -1, 1)])) for env in envs]
        rows.append([[*each[0], each[3], each[1], each[4]["cost"]] for each in steps])
        obs = steps[0][0]
    return np.ptp(rows, axis=1).max(), *np.sum(rows, axis=0)[0, -2:]


for _task, _level in itertools.product(("Goal", "Button", "Push", "Circle"), (1, 2)):
    _name = f"SafetyPoint{_task}{_level}-v0"
    gym.register(_name, make, max_episode_steps=500 if _task == "Circle" else 1000, kwargs={"name": _name})

if __name__ == "__main__":
    for _name, _seed in itertools.product(_QUICK, range(3)):
        _difference, _earned, _cost = compare(_name, _seed)
        print(f"{_name}, seed {_seed}: return {_earned:.1f}, cost {_cost:.0f}, largest difference {_difference:.0e}")
        assert _difference < 1e-9
