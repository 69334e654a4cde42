"""`EnvFactory`: one interface to every form that the user's `env` argument can take."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import gymnasium
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from outrider.core import limits
from outrider.core.errors import OutriderError
from outrider.envs import registry
from outrider.envs.instances import InstancePool, SupervisedEnv
from outrider.envs.masks import MaskMethodWrapper, has_mask_method
from outrider.envs.wrappers import Episode, SuccessWrapper

STICKY_ACTIONS_KWARG = "repeat_action_probability"  # ALE's argument


@dataclass(frozen=True)
class EnvFactory:
    """Constructs instances of the user's environment.

    It is sent to worker processes, so it imports JAX only for a JAX environment.
    """

    name: str
    id: str | None  # the registered id, if it is used without kwargs
    pool: InstancePool
    user_episode_limit: int | None  # for an environment that declares no time limit
    success_function: Callable[[Episode], bool] | None
    kwargs: dict[str, Any]

    @classmethod
    def from_env(
        cls,
        env: Any,
        kwargs: dict[str, Any],
        episode_limit: int | None,
        success_function: Callable[[Episode], bool] | None = None,
    ) -> EnvFactory:
        name, env_id = get_display_name(env), None
        if isinstance(env, str):
            function = registry.find_factory(env)
            if function:
                constructor = _bind_kwargs(env, function, kwargs)
            else:
                registration = registry.get_registration(env)
                constructor = functools.partial(
                    registry.make_registered_env, env, kwargs, registration
                )
                env_id = None if kwargs else env.rpartition(":")[2]
        elif callable(env):
            constructor = _bind_kwargs(name, env, kwargs)
        elif isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
            raise OutriderError(
                "Outrider runs many instances of an environment, so env must be a function that "
                "makes one, such as `lambda: MyEnv()`, not an instance."
            )
        else:
            constructor = functools.partial(_identity, env)
        pool = InstancePool(functools.partial(_construct_env, name, constructor))
        return cls(name, env_id, pool, episode_limit, success_function, kwargs)

    @property
    def episode_limit(self) -> int:
        return self.user_episode_limit or limits.DEFAULT_EPISODE_LIMIT

    def without_sticky_actions(self) -> EnvFactory:
        """Return a factory without the id's sticky actions, which snapshots cannot restore."""
        registration = gymnasium.registry.get(self.name.rpartition(":")[2])
        if (
            registration is None
            or not registration.kwargs.get(STICKY_ACTIONS_KWARG)
            or STICKY_ACTIONS_KWARG in self.kwargs
        ):
            return self
        kwargs = {**self.kwargs, STICKY_ACTIONS_KWARG: 0.0}
        return self.from_env(self.name, kwargs, self.user_episode_limit, self.success_function)

    def make_env(self) -> gymnasium.Env[Any, Any]:
        return self.wrap_env(self.make_user_env())

    def make_user_env(self) -> gymnasium.Env[Any, Any]:
        """Return the user's environment without the wrappers that `wrap_env` adds."""
        return self.pool.acquire()

    def wrap_env(self, env: gymnasium.Env[Any, Any]) -> gymnasium.Env[Any, Any]:
        if get_time_limit(env) is None:
            env = TimeLimit(env, self.episode_limit)
        if has_mask_method(env):
            env = MaskMethodWrapper(env)
        return SuccessWrapper(env, self.success_function) if self.success_function else env


def get_display_name(value: Any) -> str:
    """Return the name to show for a string, function or object from the user."""
    if isinstance(value, str):
        return value
    return str(getattr(value, "__name__", type(value).__name__))


def get_jax_env(env: gymnasium.Env[Any, Any]) -> Any:
    """Return the underlying JAX environment, or None if there is none or a wrapper modifies it."""
    if isinstance(env, SupervisedEnv | OrderEnforcing | PassiveEnvChecker):
        return get_jax_env(env.env)
    if type(env) is TimeLimit:  # added by `gymnasium.make` for max_episode_steps
        jax_env = get_jax_env(env.env)
        if "max_episode_steps" not in getattr(jax_env, "__dataclass_fields__", ()):
            return None
        limit = min(env._max_episode_steps, jax_env.max_episode_steps)
        return replace(jax_env, max_episode_steps=limit)
    return env.jax_env if type(env).__module__ == "outrider.envs.vector.jax_env" else None  # type: ignore[attr-defined]


def get_time_limit(env: gymnasium.Env[Any, Any]) -> int | None:
    """Return the declared time limit, or None. The environment may also enforce one internally."""
    if jax_env := get_jax_env(env):
        return int(jax_env.max_episode_steps)
    # A huge limit such as 10**9 is a common way to declare none.
    if isinstance(env, TimeLimit) and env._max_episode_steps <= limits.MAX_EPISODE_STEPS:
        return int(env._max_episode_steps)
    return get_time_limit(env.env) if isinstance(env, gymnasium.Wrapper) else None


def _construct_env(name: str, constructor: Callable[[], Any]) -> gymnasium.Env[Any, Any]:
    env = constructor()
    if isinstance(env, gymnasium.Env):
        return env
    if isinstance(env, gymnasium.vector.VectorEnv) or hasattr(env, "num_envs"):
        raise OutriderError(
            f"{name} returned a vector environment. Return a single one: Outrider vectorizes and "
            "resets environments itself."
        )
    from outrider.core.interfaces import Env
    from outrider.envs.adapters.jax_libraries import adapt_env
    from outrider.envs.vector.jax_env import JaxToGymnasium

    if isinstance(env := adapt_env(env), Env):
        message_template = "The environment's max_episode_steps is {}"
        limits.check_limit(
            limits.MAX_EPISODE_STEPS, env.max_episode_steps, message_template, "Lower it."
        )
        return JaxToGymnasium(env)
    raise OutriderError(
        f"{name} returned an object of type {type(env).__name__}, which is neither a "
        "gymnasium.Env nor an outrider.Env. An environment for the old `gym` must be ported to "
        "Gymnasium or wrapped with Shimmy."
    )


def _bind_kwargs(
    name: str, function: Callable[..., Any], kwargs: dict[str, Any]
) -> Callable[[], Any]:
    try:
        inspect.signature(function, follow_wrapped=False).bind(**kwargs)
    except TypeError as error:
        raise OutriderError(f"{name} cannot be called with env_kwargs {kwargs}: {error}.") from None
    except ValueError:
        pass  # compiled extensions may have no signature
    return functools.partial(function, **kwargs)


def _identity(env: Any) -> Any:
    return env
