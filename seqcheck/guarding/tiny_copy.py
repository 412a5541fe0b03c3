"""Probes a tiny copy of a job's architecture, in a process of its own.

In the job's process, a new model would draw on its random state, be sharded by ZeRO-3, and call
the attention that CP or SP has put in place, which waits for the other ranks.
"""

import json
import os
import subprocess
import sys
from functools import cache
from typing import Any

from seqcheck.core.errors import Unsupported
from seqcheck.core.observation import Crash
from seqcheck.core.step import LogitProbe
from seqcheck.processes.launchers import variables_outside_any_job
from seqcheck.targets.trainer.attention import FLASH

DEADLINE = 120
_MARK = "probe: "


@cache
def probe_of(config: str, attention: str, boundaries: tuple[str, ...]) -> LogitProbe | Crash:
    """Return the measurement, or a crash that says why there is none. `config` is JSON."""
    variables = variables_outside_any_job()
    variables |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=json.dumps([json.loads(config), attention, boundaries]),
            env=variables | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            capture_output=True,
            text=True,
            timeout=DEADLINE,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return Crash(message=f"Its process did not finish: {type(error).__name__}.", cause="")
    for line in done.stdout.splitlines():
        if line.startswith(_MARK):
            fields = json.loads(line.removeprefix(_MARK))
            return LogitProbe(**fields) if "errors" in fields else Crash(**fields)
    return Crash(message=f"Its process ended with code {done.returncode}.", cause="")


def _measure(config: dict[str, Any], attention: str, boundaries: list[str]) -> LogitProbe | Crash:
    from seqcheck.stand_ins.flash_attention_kernels import use_plain_flash_kernels
    from seqcheck.targets.transformers import models
    from seqcheck.tiny.architectures import shrunk

    try:
        architecture = shrunk(config["model_type"], config)
        if attention == FLASH:
            if not models.has_flash_path(architecture):
                raise Unsupported("Its flash attention cannot run on a CPU.")
            use_plain_flash_kernels()
        documents = [row["input_ids"] for row in models.rows_of(models.EXAMPLES)]
        model = models.random_model(architecture, attention)
        measured = models.probe_logits(model, documents, boundaries)
    except Unsupported as error:
        return Crash(message=str(error), cause="")
    except Exception as error:
        return Crash.of(error, building=True)
    return models.logit_probe(config["model_type"], architecture, attention, boundaries, measured)


if __name__ == "__main__":
    print(f"\n{_MARK}{json.dumps(vars(_measure(*json.load(sys.stdin))))}")
