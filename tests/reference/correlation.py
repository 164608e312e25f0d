"""Cost volumes."""

import numpy as np

from tests.reference.common import each, f64, per_axis


def correlation(a, b, radius, *, dilation=1):
    a, b, radii, steps = f64(a), f64(b), np.array(per_axis(radius, 2)), per_axis(dilation, 2)
    y = np.zeros((*a.shape[:3], *(2 * radii + 1)))
    for row, column, i, j in each(*y.shape[1:]):
        v, u = row + (i - radii[0]) * steps[0], column + (j - radii[1]) * steps[1]
        if 0 <= v < a.shape[1] and 0 <= u < a.shape[2]:
            y[:, row, column, i, j] = (a[:, row, column] * b[:, v, u]).mean(-1)
    return y.reshape(*a.shape[:3], y.shape[3] * y.shape[4])
