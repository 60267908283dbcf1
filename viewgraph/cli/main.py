"""The entry point of the `viewgraph` command."""

from collections.abc import Sequence

from viewgraph.cli.arguments import parse_arguments
from viewgraph.cli.exit_status import run_with_exit_status


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, which defaults to the process's arguments, and return its exit status."""
    return run_with_exit_status(lambda: _run_command(argv))


def _run_command(argv: Sequence[str] | None) -> None:
    arguments, settings = parse_arguments(argv)
    arguments.run(arguments, settings)
