"""Winograd's minimal filtering: F(m, r) makes m outputs of r taps with m + r - 1 products.

    y = Aᵀ[(G·taps) ⊙ (Bᵀ·pixels)]

G and Aᵀ evaluate polynomials at m + r - 2 points and at infinity, and Bᵀ interpolates them.
"""

from typing import NamedTuple

import numpy as np

# By the number of products. Points near the unit circle keep rounding errors small, and these
# make Aᵀ and Bᵀ exact in float32. The textbook's 0, ±1, ±2 have about three times the error.
_POINTS = {3: (0, 1), 4: (0, 1, -1), 5: (0, 0.75, -0.75, 1.75), 6: (0, 0.625, -0.625, 1.5, -1.5)}
MOST_PRODUCTS = max(_POINTS)


class Transforms(NamedTuple):
    pixels: np.ndarray  # Bᵀ
    taps: np.ndarray  # G
    outputs: np.ndarray  # Aᵀ

    @property
    def leaks(self) -> np.ndarray:
        """[output, pixel]: the size of the terms that a pixel adds to an output, per unit of tap.

        Those that are not in the definition cancel, but their rounding errors stay.
        """
        return np.einsum("op,pt,px->oxt", *map(abs, (self.outputs, self.taps, self.pixels))).max(-1)


def transforms(outputs: int, taps: int) -> Transforms:
    points = np.array(_POINTS[outputs + taps - 1], float)
    others = [np.delete(points, k) for k in range(len(points))]
    lagrange = [np.append(np.poly(roots)[::-1], 0) for roots in others]
    scales = [np.prod(point - roots) for point, roots in zip(points, others, strict=True)]

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    return Transforms(
        np.vstack([*lagrange, np.poly(points)[::-1]]),
        evaluation(taps) / np.array([*scales, 1])[:, None],
        evaluation(outputs).T,
    )
