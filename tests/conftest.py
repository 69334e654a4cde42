import os
import shlex
import signal

import pytest


def pytest_configure(config):
    """Share one compilation cache between tests, separate from the user's cache."""
    # A shell starts background jobs with SIGINT ignored, and one test sends SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if hasattr(config, "cache"):
        os.environ["XDG_CACHE_HOME"] = str(config.cache.mkdir("compiled"))


@pytest.fixture(autouse=True)
def disable_automatic_workers(monkeypatch):
    """Raise the step time above which worker processes start automatically.

    On a loaded machine a toy environment measures as slow, and steps taken in a worker process
    bypass a test's counters.
    """
    monkeypatch.setattr("outrider.envs.vector.backends._WORKER_SECONDS", 1.0)


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def run_command(capsys, tmp_path, monkeypatch):
    """Return a function that runs a command line in an empty directory.

    The function returns (exit status, stdout, stderr).
    """
    from outrider.cli.main import main

    monkeypatch.chdir(tmp_path)

    def run_command_line(command_line):
        return main(shlex.split(command_line)), *capsys.readouterr()

    return run_command_line
