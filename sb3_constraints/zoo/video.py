"""A video of a policy: the env's own picture, over a timeline of its violations, corrections and costs."""

from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from moviepy.video.io.ffmpeg_writer import FFMPEG_VideoWriter
from PIL import Image, ImageDraw, ImageFont

from sb3_constraints.core.constraint_set import VIOLATION
from sb3_constraints.core.errors import InputError
from sb3_constraints.core.modes import MODES

FRAME = "video_frame"
VIOLATION_COLOR, CORRECTION_COLOR, COST_COLOR = (214, 39, 40), (31, 119, 180), (230, 140, 20)
_SHIELD_ROWS = {VIOLATION: ("violations", VIOLATION_COLOR), "shield_intervened": ("corrections", CORRECTION_COLOR)}
_LEAST_WIDTH, _LABEL_WIDTH, _ROW, _STEP, _BORDER = 600, 230, 22, 2, 8  # pixels


class KeepFrame(gym.Wrapper):
    """Puts each step's picture in ``info``. A VecEnv resets before it renders, and so would never show a crash."""

    def step(self, action: Any) -> Any:
        *outcome, info = self.env.step(action)
        return *outcome, info | {FRAME: self.env.render()}


class Video:
    """Writes one frame for each step of one env. Close it afterwards.

    :param modes: the mode of each limited cost, which gets a row
    :param is_shielded: add rows for the shield's violations and corrections
    """

    def __init__(self, path: Path, fps: float, modes: Mapping[str, str], is_shielded: bool) -> None:
        if path.suffix != ".mp4":
            raise InputError(f"--video takes the name of an .mp4 file, not {path}.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()  # ffmpeg would tell of a folder that it cannot write to only later
        self.path, self.fps, self._modes = path, fps, modes
        self._rows = {key: (key, COST_COLOR) for key in modes} | (_SHIELD_ROWS if is_shielded else {})
        self._steps: deque[tuple[dict[str, float], bool]] = deque(maxlen=4096)  # more than any timeline shows
        self._totals = dict.fromkeys(self._rows, 0.0)
        self._episode, self._step = 1, 0
        self._writer: Any = None
        self._font = ImageFont.load_default(14)

    def add(self, info: Mapping[str, Any], step_costs: Mapping[str, float], has_ended: bool) -> None:
        """Draw the step that gave this ``info``."""
        values = {key: float(step_costs[key] if key in step_costs else info.get(key, 0)) for key in self._rows}
        self._steps.append((values, has_ended))
        self._totals = {key: total + values[key] for key, total in self._totals.items()}
        self._step += 1
        frame = self._draw(info.get(FRAME))
        self._writer = self._writer or FFMPEG_VideoWriter(str(self.path), frame.size, self.fps, preset="veryfast")
        self._writer.write_frame(np.asarray(frame))
        if has_ended:
            self._totals, self._episode, self._step = dict.fromkeys(self._rows, 0.0), self._episode + 1, 0

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _draw(self, picture: np.ndarray | None) -> Image.Image:
        top, picture_width = (0, 0) if picture is None else picture.shape[:2]
        width, height = max(picture_width, _LEAST_WIDTH), top + _ROW * (len(self._rows) + 1) + 2 * _BORDER
        frame = Image.new("RGB", (width + width % 2, height + height % 2), "white")  # H.264 takes even sizes
        if picture is not None:
            frame.paste(Image.fromarray(picture), ((width - picture_width) // 2, 0))
        pen, now = ImageDraw.Draw(frame), self._steps[-1][0]
        # A violation hides a correction at the same step.
        if color := next((color for key, (_, color) in _SHIELD_ROWS.items() if now.get(key)), None):
            pen.rectangle((0, 0, frame.width - 1, frame.height - 1), outline=color, width=_BORDER - 2)
        top += _BORDER
        pen.text((2 * _BORDER, top), f"episode {self._episode}, step {self._step}", "black", self._font)
        for key in self._rows:
            top += _ROW
            self._draw_row(pen, key, top, width - 2 * _BORDER)
        return frame

    def _draw_row(self, pen: ImageDraw.ImageDraw, key: str, top: int, right: int) -> None:
        """A bar for each of the latest steps, and a line where an episode ended."""
        (label, color), bottom = self._rows[key], top + _ROW - 5
        so_far = MODES[self._modes.get(key, "sum")].episode_costs(np.array(self._totals[key]), np.array(self._step))
        pen.text((2 * _BORDER, top), f"{label[:20]}: {so_far:.4g}", color, self._font)
        pen.rectangle((_LABEL_WIDTH, top, right, bottom), fill="whitesmoke")
        steps = list(self._steps)[-((right - _LABEL_WIDTH) // _STEP) :]
        largest = max(abs(values[key]) for values, _ in steps)
        for index, (values, has_ended) in enumerate(steps):
            left = _LABEL_WIDTH + index * _STEP
            if has_ended:
                pen.line((left + _STEP, top - 2, left + _STEP, bottom + 2), "gray")
            if values[key]:
                pen.rectangle((left, bottom - (bottom - top) * abs(values[key]) / largest, left + _STEP, bottom), color)
