"""The keys that TRL's command does not know, and so hands to torchrun or `accelerate launch`."""

from argparse import ArgumentParser
from collections.abc import Mapping
from functools import cache
from typing import Any

from seqcheck.preflighting.problems import Problems


@cache
def _options() -> tuple[dict[str, bool], dict[str, bool]]:
    """For torchrun and for Accelerate, whether each option takes a value."""
    from accelerate.commands.launch import launch_command_parser
    from torch.distributed.run import get_args_parser

    def of(parser: ArgumentParser) -> dict[str, bool]:
        actions = parser._actions
        return {
            name[2:]: a.nargs != 0 for a in actions for name in a.option_strings if name[1] == "-"
        }

    return of(get_args_parser()), of(launch_command_parser()) | {"accelerate_config": True}


def is_one(key: str) -> bool:
    return any(key in options for options in _options())


def check(given: Mapping[str, Any], problems: Problems) -> None:
    """TRL writes each as `--KEY VALUE`, to Accelerate unless torchrun knows them all."""
    if not given:
        return
    torchrun, accelerate = _options()
    options = torchrun if given.keys() <= torchrun.keys() else accelerate
    if lacking := sorted(given.keys() - options.keys()):
        problems.stop(
            "two launchers",
            f"{', '.join(lacking)} is torchrun's, and {min(given.keys() - torchrun.keys())} is "
            "Accelerate's. TRL hands them all to one launcher, which stops on the other's.",
        )
    for key in given:
        if options.get(key) is False:
            problems.stop(
                "launcher flag",
                f"TRL hands `--{key} {given[key]}` to its launcher. That flag takes no value, so "
                f"the launcher looks for a script named {given[key]}. Give --{key} on the command "
                "line.",
            )
