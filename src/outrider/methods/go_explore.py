"""The builder of Go-Explore, which returns by restoring states or else by a goal policy."""

from outrider.envs.analysis.metadata import EnvMetadata
from outrider.envs.analysis.restore_check import RestoreCapability
from outrider.go_explore.method import GoExplore
from outrider.methods.novelty_pursuit import make_policy_based_go_explore
from outrider.methods.schedule import MethodSchedule, Stage


def make_go_explore(metadata: EnvMetadata, restore_capability: RestoreCapability) -> MethodSchedule:
    if restore_capability.restore_method == "none":
        reason = f"Go-Explore with a goal policy, as {restore_capability.fallback_reason}"
        return MethodSchedule((Stage(make_policy_based_go_explore(metadata), reason),))
    reason = f"Go-Explore, restoring states by {restore_capability.restore_method}"
    return MethodSchedule((Stage(GoExplore(), reason),))
