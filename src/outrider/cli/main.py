"""Command-line parsing, command dispatch and exit codes."""

import contextlib
import gc
import json
import os
import sys
import threading
from collections.abc import Sequence
from typing import Any, TextIO

import tyro

from outrider.cli import experiment_commands, run_commands
from outrider.cli.options import CommandResult
from outrider.core.errors import OutriderError, format_error
from outrider.runner.signals import DeferredSignals

_DESCRIPTION = "Explore an environment with sparse rewards, and train a policy that solves it."
_COMMANDS: dict[str, Any] = {
    "solve": run_commands.Solve,
    "search": run_commands.Search,
    "check": run_commands.Check,
    "resume": run_commands.Resume,
    "eval": run_commands.Eval,
    "report": run_commands.Report,
    "export": run_commands.Export,
    "compare": experiment_commands.Compare,
    "methods": experiment_commands.Methods,
    "reproduce": experiment_commands.Reproduce,
}


def program() -> int:
    """The console script: like `main`, for a process that exits when the command ends."""
    command = _parse_command(sys.argv[1:])
    del sys.argv[1:]  # hide the flags from an environment that parses `sys.argv`
    # C libraries, workers and exit handlers also print, so file descriptor 1 stays redirected to
    # standard error.
    with os.fdopen(
        os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace"
    ) as output:
        os.dup2(2, 1)
        exit_code = _run_command(command, output)
    if any(thread.name.startswith("outrider-compiler") for thread in threading.enumerate()):
        sys.stdout.flush()
        os._exit(exit_code)  # a normal exit would wait for an unused background compilation
    # Skip finalization of JAX, which takes about 1 s, unless user code may rely on finalizers.
    with contextlib.suppress(OutriderError):  # an invalid flag, which was already reported
        if not command.runs_user_code():
            gc.freeze()
    return exit_code


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code.

    The code is 0 on success, 1 if the target was missed or the claim was not confirmed, 2 on any
    error, and 130 on an interrupt.
    """
    return _run_command(
        _parse_command(sys.argv[1:] if arguments is None else arguments), sys.stdout
    )


def _parse_command(arguments: Sequence[str]) -> Any:
    for flag in ("--envs", "--methods"):  # tyro would keep only the last occurrence
        if sum(argument.partition("=")[0] == flag for argument in arguments) > 1:
            print(
                f"outrider: {flag} is given twice. List all values after one {flag}.",
                file=sys.stderr,
            )
            raise SystemExit(2)
    return tyro.extras.subcommand_cli_from_dict(
        _COMMANDS,
        prog="outrider",
        description=_DESCRIPTION,
        args=list(arguments) or ["--help"],
        config=(tyro.conf.DisallowNone,),
    )


def _run_command(command: Any, output: TextIO) -> int:
    try:
        # Environments may print, and standard output is reserved for the result.
        with contextlib.redirect_stdout(sys.stderr), DeferredSignals():
            result: CommandResult = command.run()
    except (Exception, SystemExit) as error:
        message = format_error(error)
        print(f"outrider: {message}", file=sys.stderr)
        if command.json:
            print(json.dumps({"error": message}), file=output)
        return 2
    except KeyboardInterrupt:
        return 130
    if text := json.dumps(result.data) if command.json else result.text:
        print(text, file=output)
    return result.exit_code
