"""The commands that list methods, compare methods and reproduce published claims."""

import math
import textwrap
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from tyro.conf import FlagCreatePairsOff, Positional, arg

from outrider.cli.options import (
    Command,
    CommandResult,
    NewRunOptions,
    OptionalFlag,
    RestoreOptions,
    create_output_directory,
)
from outrider.comparison.compare import compare
from outrider.core.validation import NonNegativeInt, PositiveFloat, check_value
from outrider.envs.user_code import hash_source
from outrider.methods.registry import METHODS, MODIFIERS, STANDALONE_APIS
from outrider.methods.registry.specs import Spec


@dataclass(kw_only=True)
class Compare(RestoreOptions, NewRunOptions):
    """Run methods and a baseline over several seeds. Budgets and targets apply per run.

    --seed is the first seed. --set applies to every method, or to one: --set ppo+rnd:weight=0.01.
    Repeating the command resumes an interrupted comparison, because the default --out is named by
    a hash of the flags.
    """

    envs: Annotated[list[str], arg(metavar="ENV...")]
    """Gymnasium ids, module:Id or file.py:function."""
    methods: Annotated[list[str], arg(metavar="METHOD...")]
    """Names from `outrider methods`. Each one's unmodified learner is added as a baseline."""
    seeds: Annotated[int, arg(metavar="N")] = 5
    """Number of runs of each method on each environment."""

    def run(self) -> CommandResult:
        arguments = self.get_arguments()
        arguments.update(restore=self.restore, seed=self.seed or 0)
        out = self.out or Path("runs", f"compare-{self._hash_plan(arguments):08x}")
        result = compare(self.envs, self.methods, seeds=self.seeds, out=out, **arguments)
        text = f"{result}\nWrote report.html, summary.csv and runs.csv to {out}."
        return CommandResult(result.to_json(), text, int(any(run.error for run in result.runs)))

    def _hash_plan(self, arguments: dict[str, Any]) -> int:
        """Hash what must be equal for a comparison to resume. Its methods and seeds may differ."""
        budget_and_target = self.steps, self.seconds, self.target_return, self.target_success
        names = "restore", "episode_limit", "settings", "env_kwargs"
        run_arguments = {name: arguments[name] for name in names}
        source_hashes = filter(None, map(hash_source, self.envs))
        plan = self.envs, budget_and_target, run_arguments, *source_hashes
        return zlib.crc32(repr(plan).encode())


@dataclass(kw_only=True)
class Methods(Command):
    """List the methods, their modifiers and the standalone APIs."""

    def run(self) -> CommandResult:
        width = max(map(len, [*METHODS, *MODIFIERS])) + 4

        def format_entry(prefix: str, summary: str) -> str:
            indent = prefix.ljust(width)
            return textwrap.fill(summary, 100, initial_indent=indent, subsequent_indent=" " * width)

        lines = ["Methods"]
        lines += [format_entry(f"  {name}", spec.summary) for name, spec in METHODS.items()]
        lines += ["", "Modifiers, as in ppo+rnd"]
        lines += [format_entry(f"  {name}", spec.summary) for name, spec in MODIFIERS.items()]
        lines += ["", "Standalone Python APIs"]
        for name, spec in STANDALONE_APIS.items():
            lines += [f"  {name}: {spec.import_path}", format_entry("", spec.summary)]
        records = [
            *(_make_record(name, spec) for name, spec in METHODS.items()),
            *(_make_record(name, spec, spec.import_path) for name, spec in STANDALONE_APIS.items()),
            *(
                _make_record(f"{learner}+{name}", spec)
                for name, spec in MODIFIERS.items()
                for learner in spec.learners
            ),
        ]
        return CommandResult({"methods": records}, "\n".join(lines))


def _make_record(name: str, spec: Spec, import_path: str | None = None) -> dict[str, Any]:
    """Return one JSON record. `name` is a valid --method unless there is an `import_path`."""
    return {"name": name, "summary": spec.summary, "source": spec.source, "tool": import_path}


@dataclass(kw_only=True)
class Reproduce(Command):
    """Reproduce a published claim, or list the claims."""

    claim: Positional[Annotated[OptionalFlag[str], arg(metavar="CLAIM")]] = None
    """The name of the claim. Omit it to list all claims."""
    seed: int = 0
    """The first seed."""
    full: FlagCreatePairsOff[bool] = False
    """Run at full scale: the paper's scale, if the claim uses the paper's task. Resumes if
    interrupted."""
    steps: Annotated[OptionalFlag[float], arg(metavar="N")] = None
    """Override the training steps of every experiment in the claim."""
    out: OptionalFlag[Path] = None
    """The output directory for the plot and the results. Default: under runs/."""

    def run(self) -> CommandResult:
        from outrider.reproductions import claims
        from outrider.reproductions.reproduce import reproduce_claim

        if self.claim is None:
            names = claims.list_claim_names()
            return _list_claims({name: claims.get_claim(name) for name in names})
        check_value("seed", self.seed, NonNegativeInt)
        check_value("steps", self.steps, PositiveFloat | None)
        is_long_run = self.full or self.steps
        fixed_directory = self.out or (Path("runs", f"{self.claim}-long") if is_long_run else None)
        steps = math.ceil(self.steps) if self.steps else None
        with create_output_directory(fixed_directory, self.claim) as out:
            result = reproduce_claim(self.claim, self.seed, self.full, steps, out, print)
        return CommandResult(result.to_json(), str(result), int(not result.is_confirmed))


def _list_claims(claims: dict[str, Any]) -> CommandResult:
    rows, lines = [], []
    for name, claim in claims.items():
        attributes = {
            key: getattr(claim, key) for key in ("method", "seconds", "requires", "statement")
        }
        rows.append({"name": name, **attributes})
        requirements = "".join(f", requires the {extra} extra" for extra in claim.requires)
        lines.append(f"{name} ({claim.method}, about {claim.seconds} s{requirements})")
        lines.append(textwrap.indent(textwrap.fill(claim.statement, 96), "    "))
    return CommandResult({"claims": rows}, "\n".join(lines))
