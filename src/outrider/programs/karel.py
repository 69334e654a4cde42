"""The Karel language on a 6x6 grid. Loops and conditionals are single, non-nested statements."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from outrider.programs.language import Language

_GRID_SIZE = 6
_HEADINGS = ((1, 0), (0, 1), (-1, 0), (0, -1))

CellSet = frozenset[tuple[int, int]]


class World(NamedTuple):
    """The state of Karel and the grid.

    Attributes:
        x: Karel's column, from 0 to 5.
        y: Karel's row, from 0 to 5.
        heading: 0 is east, 1 north, 2 west and 3 south.
        markers: The (x, y) cells that contain a marker.
        walls: The (x, y) cells that are blocked.
    """

    x: int
    y: int
    heading: int
    markers: CellSet = frozenset()
    walls: CellSet = frozenset()

    def move(self) -> World | None:
        """Move one cell forward, or return None if that cell is blocked or outside the grid."""
        x, y = self.x + _HEADINGS[self.heading][0], self.y + _HEADINGS[self.heading][1]
        is_clear = 0 <= x < _GRID_SIZE and 0 <= y < _GRID_SIZE and (x, y) not in self.walls
        return World(x, y, *self[2:]) if is_clear else None

    def turn(self, quarter_turns: int) -> World:
        """Rotate counterclockwise by `quarter_turns` * 90 degrees."""
        return World(self.x, self.y, (self.heading + quarter_turns) % 4, *self[3:])

    def put_marker(self) -> World:
        return World(*self[:3], self.markers | {self[:2]}, self.walls)

    def pick_marker(self) -> World:
        return World(*self[:3], self.markers - {self[:2]}, self.walls)


def _make_while_clear_loop(body: Callable[[World], World]) -> Callable[[World], World]:
    def run_loop(world: World) -> World:
        while next_world := body(world).move():
            world = next_world
        return world

    return run_loop


def _compute_features(world: World) -> list[float]:
    (east, north), x, y = _HEADINGS[world.heading], world.x, world.y
    is_clear = [world.turn(quarter_turns).move() is not None for quarter_turns in range(4)]
    pose_features = x, y, east, north, x * east, y * north, x * north, y * east
    marker_coordinate_sums = map(sum, zip((0, 0), *world.markers, strict=True))
    return [
        *pose_features,
        *is_clear,
        (x, y) in world.markers,
        len(world.markers),
        *marker_coordinate_sums,
    ]


def _sample_world(rng: np.random.Generator) -> World:
    start, *cells = (
        divmod(cell, _GRID_SIZE) for cell in rng.permutation(_GRID_SIZE**2)[:14].tolist()
    )
    markers = [start, *cells][rng.integers(2) : 11]
    return World(
        start[0], start[1], int(rng.integers(4)), frozenset(markers), frozenset(cells[10:])
    )


KAREL = Language(
    {
        "move": World.move,
        "turn left": lambda world: world.turn(1),
        "turn right": lambda world: world.turn(-1),
        "put marker": World.put_marker,
        "pick marker": World.pick_marker,
        "if front is clear: move": lambda world: world.move() or world,
        "if front is blocked: turn left": lambda x: x if x.move() else x.turn(1),
        "if on a marker: turn right": lambda x: x.turn(-1) if x[:2] in x.markers else x,
        "while front is clear: move": _make_while_clear_loop(lambda world: world),
        "while front is clear: put marker, move": _make_while_clear_loop(World.put_marker),
        "while front is clear: pick marker, move": _make_while_clear_loop(World.pick_marker),
    },
    _sample_world,
    _compute_features,
)
