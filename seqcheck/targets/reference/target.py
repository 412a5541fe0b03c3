"""seqcheck's own reference, which must pass every rule like any other target."""

from seqcheck.core.layout import Layout
from seqcheck.targets.driver import BuiltIn, Driver, Job
from seqcheck.targets.reference.collation import Collation
from seqcheck.targets.reference.distribution import Distribution


def load(job: Job) -> Driver:
    return Collation() if job.layout.world_size == 1 else Distribution(job.layout)


TARGET = BuiltIn(
    name="reference",
    summary="seqcheck's own collation, packing and sharding",
    load=load,
    layouts=(
        Layout(),
        Layout(sp=2),
        Layout(tp=2),
        Layout(pp=2, cp=3),
        Layout(tp=2, pp=3),
        Layout(dp=2, cp=2, sp=2),
    ),
    axes=("dp", "tp", "pp", "cp", "sp"),
)
