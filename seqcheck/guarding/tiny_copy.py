"""Judges whether a job's architecture isolates packed documents, by probing a tiny copy of it.

The copy runs in a process of its own. In the job's process, a new model would draw on its random
state, be sharded by ZeRO-3, and call the attention that CP or SP has put in place, which waits for
the other ranks.
"""

import json
import os
import subprocess
import sys
from collections.abc import Container
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from seqcheck.core.errors import Unsupported
from seqcheck.core.observation import Crash
from seqcheck.core.result import Result
from seqcheck.core.step import LogitProbe, Step
from seqcheck.guarding.check_batch import BLANK
from seqcheck.processes.launchers import variables_outside_any_job
from seqcheck.rules.documents_isolated import documents_isolated
from seqcheck.rules.tally import results_of
from seqcheck.targets.trainer.attention import FLASH

RULE = documents_isolated.id
NEEDS_KERNELS = "needs GPU kernels"
_KEYS = {"position_ids": "position_ids", "cu_seq_lens_q": "cu_seq_lens", "seq_idx": "seq_idx"}
# Flex attention is given the same mask as sdpa.
_ON_CPU = {"sdpa": "sdpa", "eager": "eager", "flex_attention": "sdpa"}
_STOCK = ("transformers", "torch", "peft", "accelerate", "deepspeed", "trl", "bitsandbytes")
DEADLINE = 120
_MARK = "probe: "


def boundaries_in(keys: Container[str]) -> tuple[str, ...]:
    """Return the kinds of boundary that a batch with these keys gives its model."""
    return tuple(_KEYS[key] for key in _KEYS if key in keys)


def isolation(
    config: Any, attention: str, boundaries: tuple[str, ...], model: Any = None
) -> Result:
    """Return the verdict on a tiny copy. `model` is the job's own, if it has been built."""
    if not type(config).__module__.startswith("transformers."):
        return untold("Its code is not transformers' own.")
    tried = FLASH if "flash" in attention else _ON_CPU.get(attention)
    if tried is None:
        return untold(f"{attention} attention cannot run here.")
    probe = _probe(json.dumps([config.to_dict(), tried, boundaries], default=str))
    if isinstance(probe, Result):
        return probe
    (result,) = results_of([Step(attention=probe)], [documents_isolated], BLANK)
    if not result.is_finding:
        return result
    # Those kernels take cu_seqlens and seq_idx. None of them is given positions.
    if probe.has_gpu_kernels and boundaries != ("position_ids",) and not _runs_on_cpu(model):
        why = "It leaks on the CPU, but its GPU kernels may read the boundaries that it is given."
        return untold(why, NEEDS_KERNELS)
    if model is not None and (owner := _patched_by(model)):
        return untold(f"It leaks as transformers has it, but {owner} has replaced some layers.")
    remedy = "Train on padded batches"
    if len(boundaries) < len(_KEYS):
        remedy += ", or see whether other boundaries help"
    command = f"seqcheck check transformers.models --set model_type={probe.model_type}"
    return replace(result, message=f"{result.message}\n{remedy}: {command}")


def untold(why: str, cause: str = "") -> Result:
    """Return the inconclusive result, with the reason why."""
    message = f"A tiny copy cannot tell whether the architecture isolates packed documents. {why}"
    return replace(BLANK, rule=RULE, status="inconclusive", message=message, cause=cause)


def _runs_on_cpu(model: Any) -> bool:
    """True if the job has no GPU. CPU weights are no proof: ZeRO-3 and FSDP may offload them."""
    if model is None or torch.cuda.is_available():
        return False
    return all(weight.device.type == "cpu" for weight in model.parameters())


def _patched_by(model: Any) -> str | None:
    """Return the package that has replaced a layer of the transformers model, if any has."""
    trunks = (module for module in model.modules() if hasattr(module, "_init_weights"))
    for layer in next(trunks, model).modules():
        package = (getattr(layer.forward, "__module__", None) or "torch").partition(".")[0]
        if package not in _STOCK:
            return package
    return None


@cache
def _probe(request: str) -> LogitProbe | Result:
    """Return the measurement, or a result that says why there is none.

    `request` holds the arguments of `_measure`, as JSON.
    """
    variables = variables_outside_any_job() | {
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
    }
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=request,
            env=variables,
            capture_output=True,
            text=True,
            timeout=DEADLINE,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return untold(f"Its process did not finish: {type(error).__name__}.")
    for line in done.stdout.splitlines():
        if line.startswith(_MARK):
            fields = json.loads(line.removeprefix(_MARK))
            return LogitProbe(**fields) if "errors" in fields else untold(**fields)
    return untold(f"Its process ended with code {done.returncode}.")


def _measure(config: dict[str, Any], attention: str, boundaries: list[str]) -> dict[str, Any]:
    """Return the fields of a `LogitProbe`, or else the arguments of `untold`."""
    from seqcheck.stand_ins.transformers_flash import use_plain_flash_kernels
    from seqcheck.targets.transformers import models
    from seqcheck.tiny.architectures import shrunk

    try:
        architecture = shrunk(config["model_type"], config)
        if attention == FLASH:
            if not models.has_flash_path(architecture):
                return {"why": "Its flash attention cannot run on a CPU."}
            use_plain_flash_kernels()
        documents = [row["input_ids"] for row in models.rows_of(models.EXAMPLES)]
        model = models.random_model(architecture, attention)
        measured = models.measure_isolation(model, documents, boundaries)
    except Unsupported as error:
        return {"why": str(error)}
    except Exception as error:
        crash = Crash.of(error, building=True)
        return {"why": crash.message, "cause": NEEDS_KERNELS if crash.refusal else ""}
    return measured | {"model_type": config["model_type"]}


if __name__ == "__main__":
    print(f"\n{_MARK}{json.dumps(_measure(*json.load(sys.stdin)))}")
