"""Defaults for simulators that support only a few instances."""

from outrider.core.interfaces import Component, map_components


def limit_instances[Root: Component](method: Root, instance_limit: int | None) -> Root:
    """Cap the training and search environments at `instance_limit`, and shorten the rollouts."""
    if instance_limit is None:
        return method
    rollout_size = max(512, 128 * instance_limit)
    bounds = {"num_envs": instance_limit, "env_count": instance_limit, "rollout_size": rollout_size}
    return map_components(lambda component: component.with_upper_bounds(**bounds), method)
