"""Measure steady-state training steps per second, excluding startup, compilation and evaluation."""

import argparse
import functools
import sys
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

from baselines import ROOT, BaselineRunner, BenchmarkProcessError, get_core_count
from sampling import BenchmarkProcess, TrainFunction, serve_requests
from workloads import WORKLOADS

# Outrider on the baselines' backend, and on its default backend where that differs.
_OUTRIDER_VARIANTS = ("outrider", "envpool")
_HEADER = "| Workload | Outrider | Baselines | Ratio (range) | With EnvPool |\n" + "|---" * 5 + "|"


def prepare_outrider(name: str, stack: ExitStack) -> dict[str, TrainFunction]:
    import jax

    from outrider.config.run_config import RunConfig
    from outrider.config.runtime_arguments import RuntimeArguments
    from outrider.runner.context import create_context
    from outrider.training.trainer import Trainer

    def train_once(trainer: Trainer) -> int:
        return jax.block_until_ready(trainer.train_iteration(0))[0].reward.size

    workload, variants = WORKLOADS[name], {}
    has_sb3_baseline = "sb3" in workload.baselines
    for variant, backend in zip(
        _OUTRIDER_VARIANTS, ["gymnasium", "auto"] if has_sb3_baseline else ["auto"], strict=False
    ):
        config = RunConfig(name, workload.method, backend=backend)
        context = create_context(config, RuntimeArguments(workload.env), workload.settings)
        if not variants or context.backend.name == "envpool":
            trainer = Trainer(context.agent, context.make_init_context(), context.backend, seed=0)
            stack.enter_context(closing(trainer)).start()
            variants[variant] = functools.partial(train_once, trainer)
            variants[variant]()
    return variants


def format_row(name: str, samples: dict[str, list[float]]) -> str:
    """Return a table row. Ratios divide Outrider's sample by the fastest baseline's, per round."""
    throughputs = {variant: median(values) for variant, values in samples.items()}
    baselines = sorted(throughputs.keys() - _OUTRIDER_VARIANTS, key=throughputs.get, reverse=True)
    # Keep each library's best thread count.
    fastest = {variant.split()[0]: throughputs[variant] for variant in reversed(baselines)}
    baseline_text = ", ".join(
        f"{baseline} {throughput:,.0f}" for baseline, throughput in fastest.items()
    )

    def format_ratio(variant: str) -> str:
        if not baselines or variant not in samples:
            return ""
        ratios = [
            outrider_sample / baseline_sample
            for outrider_sample, baseline_sample in zip(
                samples[variant], samples[baselines[0]], strict=True
            )
        ]
        return f"{median(ratios):.2f} ({min(ratios):.1f} to {max(ratios):.1f})"

    return (
        f"| {name} | {throughputs['outrider']:,.0f} | {baseline_text} "
        f"| {' | '.join(map(format_ratio, _OUTRIDER_VARIANTS))} |"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_argument = parser.add_argument
    add_argument("names", nargs="*", metavar="WORKLOAD", help=f"{', '.join(WORKLOADS)} (all)")
    add_argument("--no-peers", action="store_true", help="run Outrider alone")
    add_argument("--rounds", type=int, default=5, help="samples per implementation (5)")
    add_argument("--seconds", type=float, default=1.0, help="minimum duration of a sample (1)")
    add_argument("--peers-venv", type=Path, default=ROOT / ".venv-peers", metavar="DIR")
    add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if unknown_names := set(flags.names) - set(WORKLOADS):
        parser.error(
            f"unknown workload {unknown_names.pop()!r}; choose from {', '.join(WORKLOADS)}"
        )
    if not (flags.seconds > 0 and flags.rounds > 0):
        parser.error("--seconds and --rounds must be positive")
    if flags.serve:
        serve_requests(prepare_outrider)
        return 0

    with ExitStack() as stack:

        @functools.cache
        def get_process(name: str) -> BenchmarkProcess:
            if name == "outrider":
                return BenchmarkProcess(stack, sys.executable, __file__, "--serve")
            python_path = BaselineRunner(flags.peers_venv, None).python_path
            return BenchmarkProcess(
                stack, python_path, str(ROOT / "benchmarks/baseline_throughput.py"), name
            )

        print(f"Cores: {get_core_count()}.\n\n{_HEADER}")
        for name in flags.names or WORKLOADS:
            samples = defaultdict(list)
            baselines = () if flags.no_peers else WORKLOADS[name].baselines
            try:
                for implementation in ("outrider", *baselines) * flags.rounds:
                    throughputs = get_process(implementation).sample_throughput(name, flags.seconds)
                    for variant, throughput in throughputs.items():
                        samples[variant].append(throughput)
            except BenchmarkProcessError as error:
                print(error, file=sys.stderr)
                return 1
            print(format_row(name, samples), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
