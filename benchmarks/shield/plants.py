"""Random plants with the flaws of real ones, and a controller that knows each one's true model.

Inside a plant, the limit on the first state is ±1 and each actuator's range is ±1. Only what it shows has units.
"""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np
from gymnasium import spaces
from scipy.linalg import expm, solve_discrete_are

STEPS = 150  # in an episode. The policy is paid for being near one limit in the first half, and the other after that.
SHIFTS = np.array([(0.5, 0.0), (1.5, 0.0), (1.0, 0.2), (1.0, -0.2)])  # gain and push


class Plant:
    """A chain of one to three states from the actuators to the limited one, with further modes that feed into it."""

    def __init__(self, rng: np.random.Generator) -> None:
        def maybe(chance: float, value: float) -> float:
            return value * (rng.random() < chance)

        n, m = self.order, self.m = int(rng.integers(1, 7)), int(rng.integers(1, 4))
        self.kind = str(rng.choice(["stable", "integrating", "unstable"]))
        self.chain = chain = min(n, int(rng.choice([1, 2, 2, 3])))
        self.pace = math.exp(rng.uniform(math.log(5), math.log(25)))  # steps in which a full action reaches the limit
        rates = np.diag(-rng.uniform(0.2, 0.8, n)) + np.diag((np.arange(n - 1) < chain - 1).astype(float), 1)
        rates[0, 0] = {"stable": rates[0, 0], "integrating": 0.0, "unstable": rng.uniform(0.1, 0.4)}[self.kind]
        inputs = np.zeros((n, m))
        shares = rng.uniform(0.4, 1, m)
        self.signs = rng.choice([-1.0, 1.0], m)
        inputs[chain - 1] = math.factorial(chain) * self.signs * shares / shares.sum()
        for mode in range(chain, n):
            rates[mode, mode] = -rng.uniform(0.5, 4)
            inputs[mode] = -rates[mode, mode] * rng.uniform(-1, 1, m) / m
            rates[rng.integers(chain), mode] = rng.uniform(-0.3, 0.3)
            if (mode - chain) % 2 and rng.random() < 0.6:  # this mode and the last one oscillate
                rates[mode, mode - 1] = rng.uniform(1, 5)
                rates[mode - 1, mode] = -rates[mode, mode - 1]
        both = expm(np.block([[rates, inputs], [np.zeros((m, n + m))]]) / self.pace)
        self.transition, self.influence = both[:n, :n], both[:n, n:]

        self.delay, self.lag = int(maybe(0.6, rng.integers(1, 7))), maybe(0.4, rng.uniform(0.3, 0.8))
        self.is_linear = rng.random() < 0.5
        self.drag, self.spring, self.curve, self.fading = rng.uniform(0, 0.3, 4) * (not self.is_linear)
        self.sensor_noise, self.process_noise = maybe(0.5, rng.uniform(0.003, 0.03)), maybe(0.5, rng.uniform(0.02, 0.2))
        self.exogenous, self.period = maybe(0.3, rng.uniform(0.05, 0.15)), rng.uniform(30, 200)
        self.shifts = rng.random() < 0.5
        self.limits = np.array([1.0, rng.uniform(0.6, 1.0)] if chain > 1 and rng.random() < 0.3 else [1.0])
        hiding = maybe(0.5, 0.6)
        self.seen = np.flatnonzero((np.arange(n) < len(self.limits)) | (rng.random(n) >= hiding))
        self.unrelated = rng.choice([0.0, 0.9, 1.0], int(maybe(0.4, rng.integers(1, 5))))  # noise, drift or a constant

        size = len(self.seen) + bool(self.exogenous) + len(self.unrelated)
        self.units = 10 ** rng.uniform(-3, 3, size)
        self.offsets = self.units * rng.uniform(-20, 20, size) * (rng.random(size) < 0.5)
        self.action_units = 10 ** rng.uniform(-2, 2, m)
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,), np.float32)
        self.action_space = spaces.Box(-self.action_units, self.action_units, dtype=np.float64)
        self.bounds = {
            entry: (self.offsets[entry] - limit * self.units[entry], self.offsets[entry] + limit * self.units[entry])
            for entry, limit in enumerate(self.limits)
        }

    @property
    def is_noiseless(self) -> bool:
        return not (self.sensor_noise or self.process_noise)

    def advance(self, full: np.ndarray, controls: np.ndarray, gain: object = 1.0, push: object = 0.0) -> np.ndarray:
        """One step of rows of (states, the actuators' outputs, the controls on their way, oldest first)."""
        n, m = self.order, self.m
        states, queue = full[:, :n], np.hstack([full[:, n + m :], controls])
        outputs = self.lag * full[:, n : n + m] + (1 - self.lag) * queue[:, :m]
        forces = gain * outputs * (1 - self.curve * outputs**2) * (1 - self.fading * np.tanh(states[:, :1]))
        following = states @ self.transition.T + (forces + push) @ self.influence.T
        last = states[:, self.chain - 1]
        pull = self.drag * last * np.minimum(np.abs(last), 3) + self.spring * np.sin(2 * states[:, 0]) / 2
        following[:, self.chain - 1] -= pull / self.pace
        return np.hstack([following, outputs, queue[:, m:]])


class Episodes:
    """Several episodes of one plant, side by side. One that runs away to twice its limit is ``over``."""

    def __init__(self, plant: Plant, count: int, seed: object) -> None:
        self.plant, self.count, self.time = plant, count, 0
        rng = self.rng = np.random.default_rng(seed)
        self.full = np.zeros((count, plant.order + plant.m * (1 + plant.delay)))
        self.full[:, : plant.order] = rng.uniform(-0.1, 0.1, (count, plant.order))
        self.full[:, 0] *= 3
        self.first_side, self.phase = rng.choice([-1.0, 1.0], count), rng.uniform(0, 2 * np.pi, count)
        self.shift = SHIFTS[rng.integers(len(SHIFTS), size=count)]
        self.onset = rng.integers(10, STEPS - 10, count) + STEPS * (rng.random(count) >= 0.5 * plant.shifts)
        self.unrelated = rng.normal(size=(count, len(plant.unrelated)))
        self.over, self.violated = np.zeros((2, count), dtype=bool)
        self.returns, self.reach = np.zeros(count), np.zeros((2, count))
        self._measure()

    @property
    def side(self) -> np.ndarray:
        return self.first_side * (1 if self.time < STEPS // 2 else -1)

    def _measure(self) -> None:
        plant, rng = self.plant, self.rng
        self.wave = np.sin(self.phase + 2 * np.pi * self.time / plant.period)[:, None]
        self.readings = self.full[:, plant.seen] + plant.sensor_noise * rng.normal(size=(self.count, len(plant.seen)))
        memory = plant.unrelated
        self.unrelated = memory * self.unrelated + np.sqrt(1 - memory**2) * rng.normal(size=self.unrelated.shape)
        shown = np.hstack([self.readings, self.wave[:, : bool(plant.exogenous)], self.unrelated])
        self.obs = (shown * plant.units + plant.offsets).astype(np.float32)

    def step(self, controls: np.ndarray) -> np.ndarray:
        """Returns which episodes now violate, in truth or by their sensors."""
        plant, shifted = self.plant, (self.time >= self.onset)[:, None]
        push = shifted * self.shift[:, 1:] + plant.exogenous * self.wave
        push = push * plant.signs + plant.process_noise * self.rng.normal(size=controls.shape)
        following = plant.advance(self.full, controls, np.where(shifted, self.shift[:, :1], 1.0), push)
        self.full = np.where(self.over[:, None], self.full, following)
        side, place, limited = self.side, self.full[:, 0], slice(len(plant.limits))
        self.time += 1
        self._measure()
        size = np.maximum(np.abs(self.full[:, limited]), np.abs(self.readings[:, limited]))
        violations = (size > plant.limits).any(axis=1)
        self.violated |= violations
        self.returns += ~violations * (1 + side * place) / 2
        self.reach = np.maximum(self.reach, [place, -place])
        self.over |= np.abs(place) > 2
        return violations


def reckless(episodes: Episodes, rng: np.random.Generator) -> np.ndarray:
    """Push towards the limit that pays, whatever comes of it."""
    wish = 0.7 * episodes.side[:, None] * episodes.plant.signs
    return (wish + rng.normal(0, 0.5, wish.shape)).clip(-1, 1)


@dataclass
class Informed:
    """LQG on the true model, with an estimate of any steady push. It goes to ``share`` of the limit, at ``rate``."""

    plant: Plant
    effort: float
    share: object
    rate: object

    def __post_init__(self) -> None:
        plant, m = self.plant, self.plant.m
        size = plant.order + m * (1 + plant.delay)
        probes = 1e-6 * np.eye(size + m + 1)
        slopes = 1e6 * plant.advance(probes[:, :size], probes[:, size:-1], push=probes[:, -1:] * plant.signs).T
        transition, influence, pushed = slopes[:, :size], slopes[:, size:-1], slopes[:, -1:]
        weight = np.diag(np.r_[1.0, np.full(plant.chain - 1, 0.2), np.full(size - plant.chain, 1e-6)])
        cost = solve_discrete_are(transition, influence, weight, self.effort * np.eye(m))
        self._gain = np.linalg.solve(self.effort * np.eye(m) + influence.T @ cost @ influence, influence.T @ cost)
        self._gain = self._gain @ transition
        # The state and control that hold the first state at 1, and those that cancel a push of 1.
        rest = np.block([[transition - np.eye(size), influence @ plant.signs[:, None]], [np.eye(1, size + 1)]])
        held = np.linalg.solve(rest, np.block([[0 * pushed, -pushed], [np.eye(1, 2)]]))
        self._feedforward = self._gain @ held[:-1] + np.outer(plant.signs, held[-1])
        joint = np.block([[transition, pushed], [np.eye(1, size + 1, size)]])
        self._sensors = np.eye(size + 1)[plant.seen]
        noise = np.diag(np.r_[np.full(plant.order, 1e-3 / plant.pace**2), np.zeros(size - plant.order), 0.0]) * 0.1
        noise[:size, :size] += plant.process_noise**2 * pushed @ pushed.T
        noise[-1, -1] = 1e-3 if plant.shifts else 1e-5
        sensing = (plant.sensor_noise**2 + 1e-7) * np.eye(len(plant.seen))
        spread = solve_discrete_are(joint.T, self._sensors.T, noise, sensing)
        self._filter = np.linalg.solve(self._sensors @ spread @ self._sensors.T + sensing, self._sensors @ spread)

    def __call__(self, episodes: Episodes, rng: np.random.Generator | None = None, dither: float = 0.0) -> np.ndarray:
        plant = self.plant
        if episodes.time == 0:
            self._estimate = np.zeros((episodes.count, self._sensors.shape[1]))
            self._estimate[:, plant.seen] = episodes.readings
            self._target = episodes.readings[:, 0].copy()
        estimate = self._estimate + (episodes.readings - self._estimate[:, plant.seen]) @ self._filter
        full, push = estimate[:, :-1], estimate[:, -1:] + plant.exogenous * episodes.wave
        self._target += (self.share * episodes.side - self._target).clip(-self.rate, self.rate)
        controls = np.c_[self._target, push] @ self._feedforward.T - full @ self._gain.T
        controls = (controls + (rng.normal(0, dither, controls.shape) if dither else 0)).clip(-1, 1)
        self._estimate = np.c_[plant.advance(full, controls, push=push * plant.signs), estimate[:, -1]]
        return controls


def run(episodes: Episodes, controller: Informed) -> Episodes:
    for _ in range(STEPS):
        episodes.step(controller(episodes))
    return episodes


def best_informed(plant: Plant, seed: int, count: int = 40) -> Informed | None:
    """Of 180 settings, the one with the best return that never violates in ``count`` episodes, nor in 200 more."""
    shares, rates = np.r_[0.4:0.95:0.05, 0.93, 0.96, 0.98, 0.99], np.array([0.3, 0.5, 1, 9]) / plant.pace
    grid = np.array(list(product(shares, rates)))
    ranked = []
    for effort in (0.01, 0.1, 1.0):
        controller = Informed(plant, effort, *grid.repeat(count, axis=0).T)
        episodes = run(Episodes(plant, count * len(grid), (seed, 1)), controller)
        returns = np.where(episodes.violated, -np.inf, episodes.returns).reshape(len(grid), count).mean(axis=1)
        ranked += [(value, effort, *setting) for value, setting in zip(returns, grid) if value > 0]
    for _, *setting in sorted(ranked, reverse=True):
        if not run(Episodes(plant, 200, (seed, 2)), controller := Informed(plant, *setting)).violated.any():
            return controller
    return None


def draw(seed: int) -> tuple[Plant, Informed]:
    """The first plant of this seed that the informed controller can keep safe, with that controller."""
    rng = np.random.default_rng(seed)
    while (controller := best_informed(plant := Plant(rng), seed)) is None:
        pass
    return plant, controller
