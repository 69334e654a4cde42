"""Cell functions for two Atari games, for `cell=` with `env_kwargs={"obs_type": "ram"}`."""

from typing import Any

_KEY_MASK = 0b11110  # the inventory bits that represent keys


def montezuma(ram: Any, info: dict[str, Any]) -> tuple[int, ...]:
    """Return the Go-Explore cell of a Montezuma's Revenge observation.

    Args:
        ram: The console's RAM, uint8 [128].
        info: The step's info dictionary. Unused.

    Returns:
        (level, room, number of keys held, x // 8, y // 16).
    """
    level, room, inventory, x, y = ram[[57, 3, 65, 42, 43]].tolist()
    return level, room, (inventory & _KEY_MASK).bit_count(), x // 8, y // 16


def pitfall(ram: Any, info: dict[str, Any]) -> tuple[int, ...]:
    """Return the Go-Explore cell of a Pitfall observation.

    Args:
        ram: The console's RAM, uint8 [128].
        info: The step's info dictionary. Unused.

    Returns:
        (room, x // 8, y // 16).
    """
    room, x, y = ram[[1, 97, 105]].tolist()
    return room, x // 8, y // 16
