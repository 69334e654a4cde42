"""`GoExplore`: the settings of the whole method."""

from dataclasses import replace
from typing import Self

from outrider.agents.on_policy import OnPolicy
from outrider.core.errors import OutriderError
from outrider.core.validation import Fraction, NonNegativeFloat, PositiveFloat, PositiveInt
from outrider.go_explore.backward_algorithm import BackwardAlgorithm
from outrider.go_explore.demonstrations import DemonstrationConfig
from outrider.go_explore.search import SearchConfig
from outrider.go_explore.trainer import GoExploreTrainer
from outrider.learners.self_imitation import SelfImitationPPO
from outrider.training.context import TrainingContext
from outrider.training.method_trainer import TrainingMethod
from outrider.training.plateau import PlateauCriteria


class GoExplore(TrainingMethod):
    """Go-Explore (Ecoffet et al., 2021): search, behavior cloning and robustification.

    Robustification starts episodes from progressively earlier states of a demonstration. When it
    plateaus, the search continues, or restarts from other initial states if the first demonstration
    was good enough.

    Attributes:
        search: Settings of the archive search.
        agent: The agent to train. Its learner must be `SelfImitationPPO`.
        backward: Settings of the backward algorithm that selects the start states.
        allowance: Step budget of a search that has found a usable trajectory. It doubles each time
            the search continues.
        practice: Training steps per search step, before more initial states are searched.
        cloning_timeout_rounds: Behavior cloning ends after this many rounds of updates without
            improvement.
        plateau_timeout_steps: Robustification steps without improvement that count as a plateau.
        plateau: What counts as an improvement during robustification.
        cloning_error_factor: A round of behavior cloning is an improvement if it reduces the error
            rate below this fraction of the lowest so far.
        near_target_progress: Fraction of the way to the target from which robustification is
            expected to close the gap.
        extended_budget_factor: Multiplies `allowance` while the best trajectory is below
            `near_target_progress`.
        refinement_factor: A search continues to this multiple of the steps at which it met the
            target, so that shorter trajectories can replace the first solution.
        max_demonstrations: Number of demonstrations that are kept, each from its own seed.
        min_mean_reliability: A schedule switches to its next stage if the first demonstration's
            actions have their recorded effect less often than this.
        score_gain_fraction: A demonstration whose score exceeds the others' by this fraction
            replaces them, and training restarts with new weights.
        demonstration: Settings of the conversion of a trajectory into a demonstration.
    """

    search: SearchConfig = SearchConfig()
    agent: OnPolicy = OnPolicy(SelfImitationPPO(), num_envs=64)
    backward: BackwardAlgorithm = BackwardAlgorithm()
    allowance: PositiveInt = 20_000
    practice: PositiveInt = 3
    cloning_timeout_rounds: PositiveInt = 10
    plateau_timeout_steps: PositiveInt = 100_000
    plateau: PlateauCriteria = PlateauCriteria()
    cloning_error_factor: Fraction = 0.9
    near_target_progress: Fraction = 0.6
    extended_budget_factor: PositiveInt = 8
    refinement_factor: PositiveFloat = 1.25
    max_demonstrations: PositiveInt = 32
    min_mean_reliability: Fraction = 0.7
    score_gain_fraction: NonNegativeFloat = 0.3
    demonstration: DemonstrationConfig = DemonstrationConfig()

    def __check_init__(self) -> None:
        if not isinstance(self.agent.learner, SelfImitationPPO):
            raise OutriderError("GoExplore.agent.learner must be a SelfImitationPPO.")

    @property
    def uses_state_restoration(self) -> bool:
        return True

    @property
    def has_search_phase(self) -> bool:
        return True

    def with_image_defaults(self) -> Self:
        return replace(self, plateau_timeout_steps=self.plateau_timeout_steps // 5)

    def make_trainer(self, context: TrainingContext) -> GoExploreTrainer:
        return GoExploreTrainer(self, context)

    def can_load_state_of(self, other: Self, context: TrainingContext) -> bool:
        return bool(self.search == other.search) and super().can_load_state_of(other, context)
