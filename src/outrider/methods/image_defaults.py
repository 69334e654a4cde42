"""Defaults for image observations, where training on a sample costs as much as a simulator step."""

from outrider.core.interfaces import Component, map_components
from outrider.core.spaces import EnvironmentSpec


def apply_image_defaults[Root: Component](method: Root, spec: EnvironmentSpec) -> Root:
    """If `spec` has images, reduce `num_envs`, the batch size and the updates per step."""
    if not spec.has_images:
        return method
    return map_components(lambda component: component.with_image_defaults(), method)
