"""What a preflight saw happen to a dataset, as plain data in its report."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class DataSummary:
    records: int
