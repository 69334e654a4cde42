"""Construction of the method that a name denotes."""

from dataclasses import replace

from outrider.core.interfaces import Agent
from outrider.envs.analysis.metadata import EnvMetadata
from outrider.envs.analysis.restore_check import RestoreCapability
from outrider.envs.analysis.task_properties import TaskProperties
from outrider.methods import registry
from outrider.methods.bonuses import add_bonus
from outrider.methods.image_defaults import apply_image_defaults
from outrider.methods.schedule import Method, MethodSchedule

_UNTESTED_CAPABILITY = RestoreCapability("none", "state restoration was not tested")


def depends_on_restore_capability(name: str) -> bool:
    """Return whether the method's components depend on how states can be restored."""
    spec = registry.METHODS.get(name.lower().strip())
    return spec is not None and spec.depends_on_restore_capability


def may_restore_states(name: str, metadata: EnvMetadata) -> bool:
    """Return whether the method may restore states. Testing restoration costs environment steps.

    The task's properties are ignored, because they depend on the result of that test.
    """
    metadata = replace(metadata, task_properties=TaskProperties())
    method, _ = build_method(name, metadata, RestoreCapability("snapshots"))
    return MethodSchedule.from_method(method).uses_state_restoration


def build_method(
    name: str, metadata: EnvMetadata, restore_capability: RestoreCapability = _UNTESTED_CAPABILITY
) -> tuple[Method, str]:
    """Return the method that `name` denotes, and a one-line description of it."""
    spec, modifier_names = registry.parse_method_name(name)
    if spec.depends_on_restore_capability:
        schedule = spec.load_builder()(metadata, restore_capability)
        method = schedule if len(schedule.stages) > 1 else schedule.stages[0].method
        description = schedule.stages[0].reason
    else:
        method = spec.load_builder()(metadata)
        description = f"{name} ({spec.deviation})" if spec.deviation else name

    def apply_modifiers(agent: Agent) -> Agent:
        for modifier_name in modifier_names:
            if registry.is_bonus_name(modifier_name):
                agent = add_bonus(agent, modifier_name)
            else:
                agent = registry.MODIFIERS[modifier_name].load_builder()(agent, metadata)
        return agent

    if modifier_names:
        method = method.apply_modifier(apply_modifiers)
    return apply_image_defaults(method, metadata.reader.spec), description
