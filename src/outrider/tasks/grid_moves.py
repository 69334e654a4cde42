"""The four unit moves on a grid."""

import numpy as np

HEADINGS = np.array([(1, 0), (0, 1), (-1, 0), (0, -1)])  # east, south, west, north, as (x, y)
MOVES = HEADINGS[:, ::-1]  # the same as (row, column)
