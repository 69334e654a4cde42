"""The result of `outrider.check`."""

import textwrap
from dataclasses import dataclass, field

_RESTORE_METHOD_LABELS = {
    "snapshots": "by snapshots",
    "replay": "by replaying a seed's actions",
    "none": "none",
}


@dataclass(frozen=True)
class RandomRolloutStatistics:
    """Statistics of a random-policy rollout.

    Attributes:
        steps: Environment steps taken.
        steps_per_second: Throughput of one instance on the Gymnasium backend.
        episodes: Number of completed episodes.
        rewarded_episodes: Number of completed episodes with at least one rewarded step.
        first_reward: Step of the first reward, or None.
        mean_return: Mean return of the most recent episodes, or None if none completed.
    """

    steps: int
    steps_per_second: float
    episodes: int
    rewarded_episodes: int
    first_reward: int | None
    mean_return: float | None

    def __str__(self) -> str:
        if not self.episodes:
            reward_text = (
                f"a first reward at step {self.first_reward:,}" if self.first_reward else ""
            )
            return f"{reward_text or 'no reward'} and no completed episode in {self.steps:,} steps"
        return (
            f"rewarded in {self.rewarded_episodes:,} of {self.episodes:,} episodes "
            f"({self.steps:,} steps), with a mean return of {self.mean_return:.4g}"
        )


@dataclass(frozen=True)
class Checkup:
    """The findings of `outrider.check`.

    Attributes:
        env: Name of the environment.
        observation_space: The observation space, as text.
        action_space: The action space, as text.
        usable: Whether training is possible. If False, `faults` gives the cause and the fields
            after it keep their defaults.
        faults: One message for each problem found.
        time_limit: The declared maximum episode length in steps, or None.
        backend: The backend that training would use.
        repeatable: Whether episodes are deterministic given the seed.
        restores: The state restoration method: "snapshots", "replay" or "none".
        play: Statistics of a random-policy rollout.
        target: The default target, as text.
        auto: A description of each stage of `method="auto"`, in order.
        notes: The warnings that a run would print.
    """

    env: str
    observation_space: str
    action_space: str
    usable: bool
    faults: list[str]
    time_limit: int | None = None
    backend: str | None = None
    repeatable: bool | None = None
    restores: str | None = None
    play: RandomRolloutStatistics | None = None
    target: str | None = None
    auto: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        rows = {"Observations": [self.observation_space], "Actions": [self.action_space]}
        if self.play:
            backend_text = "" if self.backend == "gymnasium" else f"; training uses {self.backend}"
            rows |= {
                "Time limit": [f"{self.time_limit:,} steps" if self.time_limit else "not declared"],
                "Speed": [
                    f"{self.play.steps_per_second:,.0f} steps/s on one instance{backend_text}"
                ],
                "Deterministic": ["yes, given the seed" if self.repeatable else "no"],
                "Restoration": [_RESTORE_METHOD_LABELS[str(self.restores)]],
                "Random policy": [str(self.play)],
                "Target": [str(self.target)],
                "auto": [self.auto[0], *(f"on a plateau: {reason}" for reason in self.auto[1:])],
                "Notes": self.notes,
            }
        lines = [self.env if self.usable else f"{self.env} cannot be trained on."]
        for title, entries in (rows | {"Faults": self.faults or ["none found"]}).items():
            wrapped_lines = [
                textwrap.fill(line, 84, subsequent_indent="  ")
                for entry in entries
                for line in entry.splitlines()
            ]
            if body := textwrap.indent("\n".join(wrapped_lines), " " * 16):
                lines.append(f"  {title:<14}{body[16:]}")
        return "\n".join(lines)
