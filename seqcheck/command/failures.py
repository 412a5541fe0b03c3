"""Says how a command went wrong: whose error came first, and what the sandbox had stopped."""

import errno
import os
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from seqcheck.command.execution import Ending
from seqcheck.core import secrets
from seqcheck.core.user_text import quoted
from seqcheck.observer.files import name_of
from seqcheck.processes.lifetime import how_it_ended
from seqcheck.sandbox.access import Account
from seqcheck.trace.events import Event, ObservedProcess

EVENTS_LOST = (
    "What the observer saw was lost, so nothing is judged. The disk of the scratch folder is full, "
    "or the command emptied that folder. TMPDIR names another place for it."
)
DISK_FULL = "The command filled the disk of the scratch folder. TMPDIR names another place for it."
PRETEND_A_GPU = "It seems to need a GPU. `--device rehearsal` pretends some, on the CPU."
_FOR_WANT_OF_A_GPU = re.compile(
    r"(?im)^.*(error|exception|assert).*(cuda|nccl|gpu|nvidia|accelerator|flash.?att|triton|bf16"
    r"|No module named '(apex|torchaudio|torchvision)|_cuda_)"
)
_LINES = 25
_NAMED = 5


def hidden_problem(account: Account, processes: Mapping[str, ObservedProcess]) -> str:
    """Return a message if a process that trained died, which `;` or `| tee` can hide."""
    for name, process in processes.items():
        if not process.trains:
            continue
        pid = int(name.rpartition("-")[2])
        if account.exit_codes is None or name != name_of(pid):  # It ran on another machine.
            code = len(process.all("crash"))
        else:
            code = account.exit_codes.get(pid, -1)
        if code:
            how = how_it_ended(code) if code > 0 else "was killed, or left running"
            return f"The command exited with code 0, but a process that trained {how}."
    return ""


def wanted_a_gpu(ending: Ending, processes: Sequence[ObservedProcess]) -> bool:
    """Return whether the command's errors speak of a GPU, and it had none."""
    settings = (event for process in processes for event in process.all("setting"))
    had_one = any(event["device"] != "cpu" for event in settings)
    return not had_one and bool(_FOR_WANT_OF_A_GPU.search(ending.output))


def was_refused(processes: Sequence[ObservedProcess]) -> bool:
    """Return whether the command died of something that a rehearsal cannot pretend."""
    crashes = (crash for process in processes for crash in process.all("crash"))
    return any(crash["error"] == "CannotPretend" for crash in crashes)


def _crashes(processes: Sequence[ObservedProcess]) -> list[Event]:
    """Return the earliest first, but those of ranks that only lost a peer last."""
    crashes = (crash for process in processes for crash in process.all("crash"))
    return sorted(crashes, key=lambda crash: (crash["lost_peer"], crash["time"]))


def first_error(processes: Sequence[ObservedProcess]) -> str:
    """Return the first Python error in a sentence, with its traceback below, or ""."""
    crashes = _crashes(processes)
    if not crashes:
        return ""
    error = crashes[0]["error"]
    place = crashes[0]["place"].replace(":", ", line ")
    text = _last_lines(crashes[0]["traceback"])
    _, has_words, words = text.rpartition(f"{error}: ")
    sentence = textwrap.shorten(re.split(r"\n|\. ", words)[0], 100, placeholder=" ...")
    says = f": {quoted(sentence)}" if has_words else "."
    return f"It raises {error} at {place}{says}\n{quoted(text)}"


def details(ending: Ending, processes: Sequence[ObservedProcess]) -> str:
    """Return the lines that follow a problem. Output may repeat a record, so it is quoted."""
    lines = [f"{note[0].upper()}{note[1:]}." for note in refusals(ending.account)]
    if os.strerror(errno.EXDEV) in ending.output:
        lines.append("In seqcheck's view of the files, some renames need --allow-write.")
    crashes = _crashes(processes)
    of_ranks = [crash for crash in crashes if crash["own_rank"] is not None]
    if of_ranks and not of_ranks[0]["lost_peer"]:
        first = of_ranks[0]
        lines.append(f"Rank {first['own_rank']} raised {first['error']} at {first['place']}:")
        return "\n".join([*lines, quoted(_last_lines(first["traceback"]))])
    output = ending.output
    if of_ranks:
        lost = ", ".join(sorted(crash["own_rank"] for crash in of_ranks))
        lines.append(f"A rank ended with no Python error. These only lost touch with it: {lost}.")
        output = "\n".join(line for line in output.split("\n") if not line.startswith("[rank"))
    elif crashes:
        lines.append(f"It raised {crashes[0]['error']} at {crashes[0]['place']}.")
    end = _last_lines(output)
    lines.append(f"The end of its output:\n{quoted(end)}" if end else "It printed nothing.")
    return "\n".join(lines)


def _last_lines(text: str) -> str:
    """Return the end of some output, with each progress bar in its last state."""
    text = secrets.masker()(text)  # Before a line is cut in the middle of one.
    lines = [line.rstrip().rpartition("\r")[2] for line in text.split("\n") if line.strip()]
    # A launcher's account of a rank's death would push the rank's own error out of sight.
    own = [n for n, line in enumerate(lines) if "torch/distributed/elastic/" in line]
    errors = [n for n in own if lines[n].startswith(("E", "W"))]
    if errors and errors[0]:
        lines = [*lines[: errors[0]][5 - _LINES :], "...", *lines[-4:]]
    return "\n".join(line[:300] for line in lines[-_LINES:])


def refusals(account: Account) -> Iterator[str]:
    if account.refused_paths:
        yield (
            f"it was kept from changing {_paths(account.refused_paths)}, as this system allows no "
            "private view of the files. Have it write to {output}, or give --allow-write"
        )
    if account.refused_hosts:
        yield (
            f"it was kept from sending to {_some(account.refused_hosts)}. "
            "If it needs that server, give --allow-host"
        )


def stand_ins(account: Account) -> Iterator[str]:
    """Yield the ways in which the command's surroundings differed from the real ones."""
    yield from refusals(account)
    if account.discarded:
        yield f"its changes to {_paths(account.discarded)} were discarded; --allow-write keeps them"


def _paths(paths: Sequence[Path]) -> str:
    here = Path.cwd()
    return _some([os.path.relpath(p) if p.is_relative_to(here) else str(p) for p in paths])


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more
