"""The nearest point of a box that is cut by a few linear constraints.

DAQP factorises a matrix as wide as the action, which takes too long at a thousand entries. The dual problem has one
variable for each row, and the box enters it as a clip.
"""

import numpy as np

from sb3_constraints.networks.compiling import compiled
from sb3_constraints.networks.kernels import Array

_PROXIMAL = 1e-8  # keeps the dual bounded when the rows contradict each other, and regular when they repeat
_ROUNDS = 3


@compiled
def is_inside(
    point: Array, previous: Array, rate: Array, low: Array, high: Array,
    rows: Array, lower: Array, upper: Array, rounding: float,
) -> bool:  # fmt: skip
    """Whether the point is in the box, within ``rate`` of ``previous``, and meets the rows. Equalities may round."""
    for j in range(len(point)):
        if not (low[j] <= point[j] <= high[j] and abs(point[j] - previous[j]) <= rate[j]):
            return False
    for i in range(len(rows)):
        value, size = _product(rows[i], point)
        tolerance = rounding * size if upper[i] - lower[i] < 4 * rounding * size else 0.0
        if not lower[i] - tolerance <= value <= upper[i] + tolerance:
            return False
    return True


@compiled
def _product(row: Array, point: Array) -> tuple[float, float]:
    """The dot product, and the sum of its terms' sizes."""
    value, size = 0.0, 0.0
    for j in range(len(point)):
        value += row[j] * point[j]
        size += abs(row[j] * point[j])
    return value, size


@compiled
def project(
    point: Array, low: Array, high: Array, scales: Array, rows: Array, lower: Array, upper: Array, rounding: float,
    out: Array, multipliers: Array,
) -> None:  # fmt: skip
    """Minimise ‖(out − point) / scales‖ subject to ``low ≤ out ≤ high`` and ``lower ≤ rows @ out ≤ upper``.

    If the rows cannot all be met, the sum of the squared distances to them is least. This is the proximal method of
    multipliers, with semismooth Newton steps and a line search on the dual (as in QPALM, arXiv 2010.02653).

    :param rounding: the relative error that ``out`` will suffer. An inequality is met with room for it
    :param multipliers: receives each row's Lagrange multiplier
    """
    count, m = rows.shape
    unit = np.empty((count, m))  # the rows with a length of 1, for the scaled entries
    shifted, lowest, highest, move = np.empty(m), np.empty(m), np.empty(m), np.empty(m)
    inverse, centres, sides, residuals = np.zeros(count), np.zeros(count), np.zeros(count), np.zeros(count)
    direction, insets, duals = np.zeros(count), np.zeros(count), multipliers
    for j in range(m):
        shifted[j], lowest[j], highest[j] = point[j] / scales[j], low[j] / scales[j], high[j] / scales[j]
    for i in range(count):
        for j in range(m):
            unit[i, j] = rows[i, j] * scales[j]
        length = np.sqrt(_product(unit[i], unit[i])[0])
        inverse[i], duals[i] = 1 / length if length > 0 else 0.0, 0.0
        for j in range(m):
            unit[i, j] *= inverse[i]

    for round_ in range(_ROUNDS):
        for iteration in range(100 + 20 * count):
            for j in range(m):
                out[j] = min(max(shifted[j], lowest[j]), highest[j])
            noise, is_solved = 1e-13, True
            for i in range(count):
                noise += 1e-15 * abs(duals[i])
            for i in range(count):
                if inverse[i] == 0:
                    continue
                value, size = _product(unit[i], out)
                if round_ and not iteration:
                    insets[i] = min(2 * rounding * (size + 1), (upper[i] - lower[i]) * inverse[i] / 2)
                value -= _PROXIMAL * (duals[i] - centres[i])
                above, below = value - upper[i] * inverse[i] + insets[i], value - lower[i] * inverse[i] - insets[i]
                tolerance = noise + 1e-15 * size
                if duals[i] > 0 or (duals[i] == 0 and above > tolerance):
                    sides[i], residuals[i] = 1.0, above
                elif duals[i] < 0 or below < -tolerance:
                    sides[i], residuals[i] = -1.0, below
                else:
                    sides[i] = residuals[i] = 0.0
                is_solved &= abs(residuals[i]) <= tolerance
            if is_solved:
                break
            _newton_direction(unit, shifted, lowest, highest, duals, residuals, sides, direction)
            slope, square, longest, blocking = 0.0, 0.0, np.inf, -1
            for j in range(m):
                move[j] = 0.0
            for i in range(count):
                slope, square = slope + direction[i] * residuals[i], square + direction[i] * direction[i]
                if direction[i] * duals[i] < 0 and -duals[i] / direction[i] < longest:
                    longest, blocking = -duals[i] / direction[i], i
                for j in range(m if direction[i] else 0):
                    move[j] += direction[i] * unit[i, j]
            if not slope > 0:
                break
            step = _line_search(shifted, lowest, highest, out, move, slope, _PROXIMAL * square, longest)
            for j in range(m):
                shifted[j] -= step * move[j]
            for i in range(count):
                duals[i] = 0.0 if i == blocking and step == longest else duals[i] + step * direction[i]
        for i in range(count):
            centres[i] = duals[i]
    for j in range(m):
        out[j] = min(max(shifted[j] * scales[j], low[j]), high[j])
    for i in range(count):
        multipliers[i] *= inverse[i]


@compiled
def _newton_direction(
    unit: Array, shifted: Array, lowest: Array, highest: Array, duals: Array, residuals: Array, sides: Array,
    direction: Array,
) -> None:  # fmt: skip
    """Newton's step for the rows that have a side. One that it would give the wrong sign is left out."""
    count, m = unit.shape
    free, active, size = np.empty(m), np.empty(count, np.int64), 0
    for i in range(count):
        direction[i] = 0.0
        if sides[i]:
            active[size] = i
            size += 1
    hessian, system = np.empty((size, size)), np.empty((size, size + 1))
    for a in range(size):
        for j in range(m):
            free[j] = unit[active[a], j] if lowest[j] < shifted[j] < highest[j] else 0.0
        for b in range(a + 1):
            hessian[a, b] = hessian[b, a] = _product(free, unit[active[b]])[0]
    is_done = False
    while not is_done:
        for a in range(size):
            for b in range(size):
                system[a, b] = hessian[a, b] * abs(sides[active[a]] * sides[active[b]])
            system[a, a] += _PROXIMAL
            system[a, size] = residuals[active[a]] * abs(sides[active[a]])
        for a in range(size):  # positive definite, so it needs no pivoting
            for b in range(size):
                factor = system[b, a] / system[a, a]
                for c in range(a, size + 1 if b != a and factor else 0):
                    system[b, c] -= factor * system[a, c]
        is_done = True
        for a in range(size):
            i = active[a]
            direction[i] = system[a, size] / system[a, a]
            if duals[i] == 0 and direction[i] * sides[i] < 0:
                sides[i], is_done = 0.0, False


@compiled
def _line_search(
    shifted: Array, lowest: Array, highest: Array, start: Array, move: Array, slope: float, least_curvature: float,
    longest: float,
) -> float:  # fmt: skip
    """The step, up to ``longest``, at which the dual stops rising. Its slope is piecewise linear and falls."""
    short, long, step = 0.0, np.inf, min(1.0, longest)
    for _ in range(100):
        rise, curvature = slope - step * least_curvature, least_curvature
        for j in range(len(move)):
            value = shifted[j] - step * move[j]
            clipped = min(max(value, lowest[j]), highest[j])
            rise += move[j] * (clipped - start[j])
            curvature += move[j] * move[j] if clipped == value else 0.0
        if abs(rise) <= 1e-3 * slope or (rise > 0 and step == longest):
            break
        short, long = (step, long) if rise > 0 else (short, step)
        step = min(step + rise / curvature, longest)
        if not short < step < long:
            step = (short + long) / 2 if short else long / 8
    return step
