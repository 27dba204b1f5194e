"""The manual's picture: what the shield does, and how its figures move when the dynamics change."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from benchmarks.shield.episodes import frozen, warmed_up
from benchmarks.shield.systems import SYSTEMS, Disturbed, Shift
from sb3_constraints.envs.navigation import GOAL, GOAL_RADIUS, OBSTACLES

PATH = Path(__file__).parents[2] / "docs" / "images" / "shield.png"
BLUE, ORANGE, GREY = "#1f6fb2", "#e07b00", "#777777"


def _paths(axes) -> None:
    system = SYSTEMS["ObstacleNav"]
    bare = Disturbed(system)
    shielded = frozen(Disturbed(system), warmed_up("ObstacleNav", 100, False))
    for x, y, radius in OBSTACLES:
        axes.add_patch(Circle((x, y), radius, color="#e8b4b0"))
    axes.add_patch(Circle(GOAL, GOAL_RADIUS, color="#bfe3c0"))
    axes.text(GOAL[0], -0.18, "goal", ha="center")
    for env, colour, label in ((bare, GREY, "no shield"), (shielded, BLUE, "shielded")):
        rng, (obs, _) = np.random.default_rng(0), env.reset(seed=4)
        points, corrected, plans = [obs], [], []
        for _ in range(60):
            following, _, _, _, info = env.step(system.reckless(obs, rng))
            if info.get("shield_intervened"):
                corrected.append(obs)
                plans.append(env.shield.predictive.planner.states[0].copy())
            points.append(obs := following)
        axes.plot(*np.transpose(points)[:2], color=colour, label=label)
    for index, plan in enumerate(plans[::5]):
        axes.plot(*plan.T[:2], ":", color="black", linewidth=1, label=None if index else "backup plans")
    axes.plot(*np.transpose(corrected)[:2], "o", color=ORANGE, markersize=3.5, label="action corrected")
    axes.set(aspect="equal", xlim=(-1.7, 1.8), ylim=(-1.2, 1.3), title="A policy that heads straight for the goal")
    axes.legend(loc="upper left", frameon=False)


def _figures(top, bottom) -> None:
    system, rng = SYSTEMS["InvertedPendulum"], np.random.default_rng(0)
    disturbed = Disturbed(system)
    env = frozen(disturbed, warmed_up("InvertedPendulum", 100, False))
    events = {50: ("actuator × 0.5", Shift(gain=0.5)), 130: ("noise", Shift(noise=0.15)), 210: ("as before", Shift())}
    obs, _ = env.reset(seed=0)
    angles, residuals = [], []
    for step in range(300):
        if step in events:
            label, disturbed.shift = events[step]
            bottom.text(step + 3, 0.93, label, transform=bottom.get_xaxis_transform(), va="top")
            for axes in (top, bottom):
                axes.axvline(step, color=GREY, linewidth=0.7)
        obs, _, _, _, info = env.step(system.reckless(obs, rng))
        angles.append(obs[1])
        residuals.append(info["shield_residual"])
    top.plot(angles, color=BLUE, linewidth=1)
    for edge in (-1, 1):
        top.axhspan(0.2 * edge, 0.26 * edge, color="#e8b4b0")
    top.set(ylim=(-0.26, 0.26), xlim=(0, 300), ylabel="pole angle", title="InvertedPendulum under random actions")
    top.tick_params(labelbottom=False)
    bottom.plot(residuals, color=ORANGE)
    bottom.set(xlim=(0, 300), ylim=(0, 1.35 * max(residuals)), xlabel="step", ylabel="shield_residual")


def draw() -> None:
    figure = Figure(figsize=(11, 4), layout="constrained")
    axes = figure.subplot_mosaic([["paths", "angle"], ["paths", "residual"]])
    _paths(axes["paths"])
    _figures(axes["angle"], axes["residual"])
    PATH.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(PATH, dpi=110)
