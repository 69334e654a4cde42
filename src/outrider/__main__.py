"""Entry point of `python -m outrider`."""

from outrider.cli.main import program

raise SystemExit(program())
