"""What TRL's targets share: its length limit, and its packing strategies in each release."""

from typing import Any

from seqcheck.targets.driver import at_least

DEFAULT_MAX_LENGTH = 1024


def packing_strategies() -> dict[str, str | None]:
    """Today's name of each strategy in this release, with the name that the release gave it."""
    names: dict[str, str | None] = {}
    if at_least("trl", "0.19.0"):
        names["bfd"] = "bfd" if at_least("trl", "0.20.0") else "ffd"
    if at_least("trl", "0.29.0"):
        names["bfd_split"] = "bfd_split" if at_least("trl", "1.0.0") else "bfd-requeue"
    return names | {"wrapped": "wrapped" if names else None}


def packing_policy(strategy: str | None) -> dict[str, Any]:
    # trl 0.27.0 to 0.28.0 document that best fit splits an overlong row. 0.29.0 named that anew.
    bfd_splits = at_least("trl", "0.27.0") and not at_least("trl", "0.29.0")
    splits = strategy == "bfd_split" or (strategy == "bfd" and bfd_splits)
    return {
        "cross_documents": strategy == "wrapped",
        "overflow": "split" if splits else "cut",
    }
