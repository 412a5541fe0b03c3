"""`seqcheck preflight`."""

import click

COMMANDS: tuple[click.Command, ...] = ()
