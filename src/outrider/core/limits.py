"""Limits on problem size and memory, which are checked before a run starts."""

from pathlib import Path

import psutil

from outrider.core.errors import OutriderError

MAX_NESTING_DEPTH = 32  # of Dict and Tuple spaces
MAX_ARRAY_COUNT = 64  # in an observation or an action
MAX_FEATURE_COUNT = 2**20  # in an observation, after frame preprocessing
MAX_CATEGORY_COUNT = 2**17  # summed over an observation's or an action's discrete variables
MAX_EPISODE_STEPS = 1_000_000
DEFAULT_EPISODE_LIMIT = 10_000  # steps of a training episode, if no limit is declared or given

_CGROUP_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_limit(limit: int, count: int, template: str, remedy: str) -> None:
    """Raise `OutriderError` if `count` exceeds `limit`. `template` has a {} for `count`."""
    if count > limit:
        raise OutriderError(
            f"{template.format(f'{count:,}')}, and the limit is {limit:,}. {remedy}"
        )


def get_available_memory() -> int:
    """Return the allocatable bytes under the machine, cgroup and `ulimit -v` limits."""
    process = psutil.Process()
    usage, available_bytes = process.memory_info(), [psutil.virtual_memory().available]
    for path in filter(Path.exists, map(Path, _CGROUP_LIMIT_PATHS)):
        if (limit := path.read_text().strip()).isdigit():
            available_bytes.append(int(limit) - usage.rss)
    if psutil.LINUX and (address_space_limit := process.rlimit(psutil.RLIMIT_AS)[0]) >= 0:
        available_bytes.append(address_space_limit - usage.vms)
    return int(min(available_bytes))


def require_memory(required_bytes: float, purpose: str, remedy: str) -> None:
    if required_bytes > (available_bytes := get_available_memory()):
        raise OutriderError(
            f"{purpose} needs about {required_bytes / 1e9:,.2f} GB of memory, and "
            f"{available_bytes / 1e9:,.2f} GB is free. {remedy}"
        )
