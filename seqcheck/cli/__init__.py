"""The `seqcheck` command."""

import gc
import io
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module

import click

from seqcheck.core.errors import CannotCheck
from seqcheck.core.version import __version__
from seqcheck.processes.lifetime import interrupt_on_signals
from seqcheck.report.console import Styled, echo

_SECTIONS = {
    "Find faults": {"run": "run", "preflight": "preflight", "check": "check", "matrix": "matrix"},
    "Use a report": dict.fromkeys(("report", "replay", "accept", "script"), "reports"),
    "Find what an upgrade breaks": dict.fromkeys(
        ("compare", "diff", "bisect", "calls"), "upgrades"
    ),
    "Look up": dict.fromkeys(("list", "explain"), "information"),
}
"""Every command with its module, under its heading in `--help`. The usual ones come first."""
_MODULES = {name: module for section in _SECTIONS.values() for name, module in section.items()}


def _command(name: str) -> click.Command:
    """Import a command, so that none waits for the imports of the others."""
    members = vars(import_module(f"seqcheck.cli.{_MODULES[name]}")).values()
    return next(each for each in members if isinstance(each, click.Command) and each.name == name)


class _Commands(click.Group):
    """The commands. Each returns its exit code, or None for 0."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        # For an unknown name, click suggests the nearest of those that it has been given.
        for name in [cmd_name] if cmd_name in _MODULES else _MODULES:
            self.add_command(_command(name))
        return super().get_command(ctx, cmd_name)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _exit_codes(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> None:
        with _exit_codes(ctx):
            ctx.exit(super().invoke(ctx) or 0)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, names in _SECTIONS.items():
            commands = map(_command, names)
            with formatter.section(heading):
                formatter.write_dl([(f"{c.name:<9}", c.get_short_help_str(200)) for c in commands])


@contextmanager
def _exit_codes(ctx: click.Context) -> Iterator[None]:
    """Turn an exception into a message and an exit code."""
    try:
        yield
    except CannotCheck as error:
        echo(Styled("Cannot check.", "red", bold=True), f" {error}", err=True)
        ctx.exit(2)
    except KeyboardInterrupt:
        with suppress(OSError):  # The terminal may have hung up.
            echo("Interrupted.", err=True)
        ctx.exit(130)
    except click.ClickException as error:
        usage = io.StringIO()  # The message quotes the user's words, so `echo` must escape it.
        error.show(usage)
        echo(usage.getvalue().rstrip(), err=True)
        ctx.exit(error.exit_code)
    except (click.Abort, click.exceptions.Exit, BrokenPipeError):
        raise
    except Exception:
        # Python would exit with 1, which a script would take for a finding.
        fault = "Cannot check. That is a fault in seqcheck itself; please report it."
        echo(traceback.format_exc(), fault, err=True)
        ctx.exit(2)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="seqcheck")
def seqcheck() -> None:
    """Find the token that went wrong between an LLM's dataset and its loss.

    Exit codes: 0 nothing failed; 1 something failed that is not known; 2 could not check.
    """


def main() -> None:
    interrupt_on_signals()
    # With the default threshold, the collector scans all of torch's objects again and again.
    gc.set_threshold(50_000)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a character of a name.
        sys.stdout.reconfigure(errors="backslashreplace")
    seqcheck.main(sys.argv[1:], prog_name="seqcheck")
