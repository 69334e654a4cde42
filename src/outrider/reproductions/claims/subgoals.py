"""A goal policy needs intermediate cells as subgoals (Ecoffet et al., 2021)."""

from dataclasses import replace

from outrider.config.run_config import RunConfig
from outrider.config.runtime_arguments import RuntimeArguments
from outrider.goals.subgoal_archive import SubgoalArchive
from outrider.methods.novelty_pursuit import make_novelty_pursuit, make_policy_based_go_explore
from outrider.reproductions.claim import Claim, ExperimentConfig

_ENV = "outrider/SlipperyMaze-v0"
_ENV_KWARGS = {"lanes": 12, "length": 17, "max_episode_steps": 800}


def _make_experiments(is_full_size: bool) -> list[ExperimentConfig]:
    _, metadata = RuntimeArguments(_ENV).inspect_environment(
        RunConfig(_ENV, "go-explore", env_kwargs=_ENV_KWARGS)
    )
    agents = {
        "chain of subgoals": make_policy_based_go_explore(metadata),
        # The same archive, with a goal policy that is trained on distant goals.
        "final goal only": make_novelty_pursuit(metadata, SubgoalArchive(subgoal_distance=None)),
    }
    steps = 200_000 if is_full_size else 40_000
    return [
        ExperimentConfig(
            name, _ENV, replace(agent, should_learn_task=False), steps, env_kwargs=_ENV_KWARGS
        )
        for name, agent in agents.items()
    ]


CLAIM = Claim(
    method="go-explore",
    statement="Returning along a chain of subgoals gives a higher visitation entropy in a long "
    "serpentine maze than conditioning on the final goal, comparing its worst seed with the "
    "other's best.",
    metric="entropy",
    make_experiments=_make_experiments,
    check_values=lambda values: values["chain of subgoals"].min() > values["final goal only"].max(),
    seconds=50,
    caveat="The maze replaces Atari, and DQN with HER replaces PPO with self-imitation.",
    position_function=lambda observation: observation["observation"],
)
