"""`nvidia-smi`, as far as launch scripts use it. Its first argument is the number of GPUs."""

from __future__ import annotations

import argparse

GPU_NAME = "NVIDIA A100 (pretended)"


def list_gpus() -> None:
    """Print a line for each GPU: the fields of `--query-gpu`, or else what `-L` prints."""
    parser = argparse.ArgumentParser()
    parser.add_argument("count", type=int)
    parser.add_argument("--query-gpu")
    parser.add_argument("--format", default="")
    given, _ = parser.parse_known_args()
    fields = [name.strip() for name in given.query_gpu.split(",")] if given.query_gpu else []
    if fields and "noheader" not in given.format:
        print(", ".join(fields))
    memory = "81920" if "nounits" in given.format else "81920 MiB"
    answers = {"name": GPU_NAME, "gpu_name": GPU_NAME, "count": given.count, "compute_cap": "8.0"}
    answers.update({"memory.total": memory, "memory.free": memory})
    for index in range(given.count):
        answers["index"] = index
        queried = ", ".join(str(answers.get(field, 0)) for field in fields)
        print(queried or f"GPU {index}: {GPU_NAME} (UUID: GPU-{index})")


if __name__ == "__main__":
    list_gpus()
