"""The `seqcheck` command."""

import gc
import io
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import click

from seqcheck.cli import (
    calls,
    checks,
    information,
    matrix,
    preflight,
    reports,
    run,
    scripts,
    upgrades,
)
from seqcheck.core.errors import CannotCheck
from seqcheck.core.version import __version__
from seqcheck.processes.lifetime import interrupt_on_signals
from seqcheck.report.console import Styled, echo


class _Commands(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _exit_codes(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _exit_codes(ctx):
            return super().invoke(ctx)


@contextmanager
def _exit_codes(ctx: click.Context) -> Iterator[None]:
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
        usage = io.StringIO()  # It quotes the user's words.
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


for _command in (
    run.run,
    checks.check,
    checks.replay,
    checks.accept,
    matrix.matrix,
    reports.report,
    upgrades.diff,
    upgrades.compare,
    upgrades.bisect,
    calls.calls,
    scripts.script,
    preflight.preflight,
    information.list_,
    information.explain,
):
    seqcheck.add_command(_command)


def main() -> None:
    interrupt_on_signals()
    # With the default threshold, the collector scans all of torch's objects again and again.
    gc.set_threshold(50_000)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a character of a name.
        sys.stdout.reconfigure(errors="backslashreplace")
    seqcheck.main(sys.argv[1:], prog_name="seqcheck")
