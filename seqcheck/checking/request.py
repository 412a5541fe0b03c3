"""What a user asks of a check."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from seqcheck.core.case import Value
from seqcheck.core.known_findings import Known
from seqcheck.core.layout import Layout


@dataclass(frozen=True, kw_only=True)
class Request:
    """How to check a target."""

    kind: str | None = None
    settings: dict[str, Value] = field(default_factory=dict)
    points: Sequence[dict[str, Value]] = ({},)
    """More settings. Each set of them is searched in turn, on the same running ranks."""
    layouts: Sequence[Layout] = ()
    pins: tuple[str, ...] = ()
    launcher: str | None = None
    known: Sequence[Known] = ()
    seed: int = 0
    max_examples: int | None = None
