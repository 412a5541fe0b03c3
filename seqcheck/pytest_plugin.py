"""Gives pytest the option `--seqcheck-update`. pytest loads this file in every run."""

import os
from typing import Any

UPDATE = "SEQCHECK_UPDATE_SNAPSHOTS"


def pytest_addoption(parser: Any) -> None:
    parser.getgroup("seqcheck").addoption(
        "--seqcheck-update",
        action="store_true",
        help="Write the snapshots of seqcheck.run anew, in place of comparing with them.",
    )


def pytest_configure(config: Any) -> None:
    if config.getoption("seqcheck_update") and UPDATE not in os.environ:
        os.environ[UPDATE] = "1"
        config.add_cleanup(lambda: os.environ.pop(UPDATE, None))
