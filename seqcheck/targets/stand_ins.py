"""Everything that is replaced so that GPU libraries run on CPU ranks.

A stand-in replaces device plumbing and never the code under test. Each function installs its own
and returns their descriptions, which every result then carries.
"""

from functools import cache
from typing import Any


@cache
def for_deepspeed() -> tuple[str, ...]:
    import deepspeed
    import torch.distributed as dist
    from deepspeed.runtime.sequence_parallel import ulysses_sp

    # Building it takes minutes, and an interrupted build leaves a lock that hangs later runs.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

    def all_gather(outputs: list[Any], tensor: Any, group: Any = None, **_: Any) -> None:
        for index, output in enumerate(outputs):
            source = index if group is None else dist.get_global_rank(group, index)
            if source == dist.get_rank():
                output.copy_(tensor.reshape(output.shape))
            dist.broadcast(output, source, group=group)

    ulysses_sp.dist = _Patched(ulysses_sp.dist, all_gather=all_gather)
    return (
        "DeepSpeed's shared-memory collectives are off, so gloo moves all data",
        "the Ulysses adapter's all_gather is a broadcast from each rank, since gloo takes no uneven lengths",
    )


class _Patched:
    """A module as one importer sees it, with some names replaced."""

    def __init__(self, module: Any, **replaced: Any) -> None:
        self.__dict__.update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
