"""Schedules that alternate between methods."""

from dataclasses import replace
from typing import Self

from outrider.core.interfaces import Agent, Component
from outrider.core.validation import PositiveInt
from outrider.training.method_trainer import TrainingMethod, to_training_method
from outrider.training.plateau import PlateauCriteria


class Stage(Component):
    """One method of a `MethodSchedule`, and the conditions for switching to the next.

    Attributes:
        method: The method to train.
        reason: A description that is reported when the stage starts.
        plateau_timeout_steps: Steps without improvement before switching. It doubles after each
            plateau of this stage.
        first_reward_timeout_steps: If set, replaces `plateau_timeout_steps` until the first reward.
        coverage_counts_as_progress: Whether growth in the visited state count is an improvement.
        near_target_timeout_factor: Multiplies `plateau_timeout_steps` while the better training
            episodes already meet the target.
        plateau: What counts as an improvement.
        requires_hidden_state: If True, the stage is skipped until training episodes show that the
            final transition does not determine their reward. It then takes over at once.
    """

    method: Agent | TrainingMethod
    reason: str
    plateau_timeout_steps: PositiveInt = 300_000
    first_reward_timeout_steps: PositiveInt | None = None
    coverage_counts_as_progress: bool = True
    near_target_timeout_factor: PositiveInt = 1
    plateau: PlateauCriteria = PlateauCriteria()
    requires_hidden_state: bool = False

    @property
    def training_method(self) -> TrainingMethod:
        return to_training_method(self.method)

    def with_image_defaults(self) -> Self:
        # Training steps on images are expensive. Search steps cost only the simulator's time.
        if self.training_method.has_search_phase:
            return self
        return replace(self, plateau_timeout_steps=self.plateau_timeout_steps // 5)


class MethodSchedule(Component):
    """Trains methods in round-robin order. Each runs until it plateaus, and keeps its state.

    Attributes:
        stages: The methods, in order.
        plateau_check_steps: Steps between two checks for a plateau.
    """

    stages: tuple[Stage, ...]
    plateau_check_steps: PositiveInt = 10_000

    @classmethod
    def from_method(cls, method: Method) -> MethodSchedule:
        return method if isinstance(method, MethodSchedule) else cls((Stage(method, ""),))

    @property
    def uses_state_restoration(self) -> bool:
        return any(stage.training_method.uses_state_restoration for stage in self.stages)


# Not a `type` statement, because `isinstance` rejects type aliases.
Method = Agent | TrainingMethod | MethodSchedule
