"""The commands that compare and present reports."""

import click

COMMANDS: tuple[click.Command, ...] = ()
