"""JIT compilation with a persistent disk cache, optionally in a background thread."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import jax
import platformdirs

from outrider.core.deadline import get_deadline
from outrider.core.garbage_collection import pause_garbage_collection

_MAX_CACHE_BYTES = 2**29
_POLL_SECONDS = 0.1


def jit(function: Callable[..., Any], *, donate_argnums: tuple[int, ...] = ()) -> Any:
    _enable_disk_cache()
    return jax.jit(function, donate_argnums=donate_argnums)


class AsyncCompiledFunction:
    """Compiles `function` in a background thread, for arguments shaped like `example_arguments`.

    XLA releases the GIL while it compiles, so imports and the first rollout run concurrently.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *example_arguments: Any,
        donate_argnums: tuple[int, ...] = (),
    ) -> None:
        with pause_garbage_collection():
            lowered = jit(function, donate_argnums=donate_argnums).lower(*example_arguments)
        self.out_info = lowered.out_info
        executor = ThreadPoolExecutor(1, "outrider-compiler")
        self._executable = executor.submit(lowered.compile)
        executor.shutdown(wait=False)

    def wait_until_compiled(self) -> None:
        while not self._executable.done():
            get_deadline().check()
            wait([self._executable], _POLL_SECONDS)

    def __call__(self, *arguments: Any) -> Any:
        self.wait_until_compiled()
        return self._executable.result()(*arguments)


@functools.cache
def _enable_disk_cache() -> None:
    if jax.config.jax_compilation_cache_dir is None:
        update_config: Any = jax.config.update
        update_config("jax_compilation_cache_dir", platformdirs.user_cache_dir("outrider"))
        update_config("jax_compilation_cache_max_size", _MAX_CACHE_BYTES)
        update_config("jax_persistent_cache_min_compile_time_secs", 0.05)
