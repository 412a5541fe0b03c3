"""What Megatron's targets share: its import on a CPU, a job's options, and its rows as samples."""

import sys
from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from itertools import groupby
from pathlib import Path
from typing import Any

from packaging.version import Version

from seqcheck.core.case import Case
from seqcheck.core.errors import CannotCheck, Unsupported
from seqcheck.core.layout import Layout
from seqcheck.core.observation import Encoding, Recipe
from seqcheck.core.options import Option, Options, option
from seqcheck.core.policy import Policy
from seqcheck.stand_ins import device
from seqcheck.targets.driver import Job, versions
from seqcheck.targets.megatron import stand_ins
from seqcheck.targets.megatron.megatron_releases import (
    BROADCAST_IN_CORE,
    PADDING_CUT,
    TRAINING_PACKAGE,
    has_trait,
)
from seqcheck.targets.recipe import RecipeDriver
from seqcheck.trace.rows import Row
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS, IGNORE

_applied: list[Recipe] = []
"""The stand-ins that this process has."""
PRETRAINING = {"mode": ("pretraining",)}
SFT = {"mode": ("sft",)}
NOT_HYBRID = {"mode": ("pretraining", "sft")}
SAMPLER = "seqcheck packs the SFT samples and deals all samples to the DP ranks; no sampler is run"
SFT_TOKENIZER = (
    "for SFT, seqcheck's own tokenizer makes the labels, and masks each conversation's first "
    "token as a chat template's header would"
)
ONE_PACKED_ROW = Option("micro_batch_size", (1, 2, 3), size=True, needs=PRETRAINING)
PLURAL_CUT = "get_batches_on_this_cp_rank"
NO_PADDING = {"context_parallel_size": 1, "sequence_parallel_size": 0}


@dataclass(frozen=True, kw_only=True)
class JobOptions(Options):
    mode: str = option("pretraining", "sft")
    seq_length: int = option(4, size=True)
    micro_batch_size: int = option(1, 2, 3, size=True, needs=NOT_HYBRID)
    virtual_stages: int = option(1, 2)
    mtp: str | None = option(None, "last", "middle", needs=NOT_HYBRID)
    sequence_parallel: bool = option(False, True)
    model: str = option("gpt", "mamba", needs={"mtp": (None,)})
    cp_cut: str = option("get_batch_on_this_cp_rank", PLURAL_CUT, needs=SFT)
    """The function that cuts for CP. The second pads each document itself, so the dataset does
    not."""
    checkout: str | None = option(None, open=True)
    script: str | None = option(None, open=True)

    @classmethod
    def on(cls, layout: Layout, *, is_glue: bool) -> dict[str, Any]:
        """Return the changes to `offered` for this layout and release.

        `cp_cut` is offered only for seqcheck's own glue, since other code chooses its own cut.
        """
        return {
            "micro_batch_size": has_trait(BROADCAST_IN_CORE) or ONE_PACKED_ROW,
            "virtual_stages": layout.pp > 1 or (1,),
            "mtp": layout.pp > 2 or (None, "last"),
            "sequence_parallel": layout.tp > 1,
            "cp_cut": is_glue and has_trait(PADDING_CUT) and layout.cp > 1,
        }

    @property
    def is_sft(self) -> bool:
        """True if the samples are packed conversations, as they also are under hybrid CP."""
        return self.mode != "pretraining"

    def source(self, case: Case, **policy: Any) -> Source:
        """Return the case's tokens in this mode. `policy` has the other fields of the policy."""
        encoding = Encoding(eos_token_id=EOS, supervise="completions" if self.is_sft else "all")
        return Source(case, encoding, Policy(cross_documents=not self.is_sft, **policy))

    def arguments(self, layout: Layout) -> dict[str, Any]:
        """Return the job's arguments. All but the last two are Megatron's own."""
        virtual = self.virtual_stages if self.virtual_stages > 1 else None
        return {
            "sft": self.is_sft,
            "hybrid_context_parallel": self.mode == "hybrid",
            "dynamic_context_parallel": self.mode == "hybrid",
            "create_attention_mask_in_dataloader": False,
            "micro_batch_size": self.micro_batch_size,
            "seq_length": self.seq_length,
            "tensor_model_parallel_size": layout.tp,
            "context_parallel_size": layout.cp,
            "pipeline_model_parallel_size": layout.pp,
            "virtual_pipeline_model_parallel_size": virtual,
            "sequence_parallel": self.sequence_parallel,
            "mtp_num_layers": 1 if self.mtp else None,
            "is_hybrid_model": self.model == "mamba",
            "pad_in_cut": self.cp_cut == PLURAL_CUT,
            "mtp_before_last_stage": self.mtp == "middle",
        }

    def padding(self, layout: Layout, cp: int) -> dict[str, int]:
        """Return the settings that make SFTDataset pad each document for its CP and TP ranks.

        Raise if `seq_length` cannot be cut over those ranks.
        """
        tp = layout.tp if self.sequence_parallel else 1
        multiple = tp * (2 * cp if cp > 1 else 1)
        if self.seq_length % multiple:
            raise CannotCheck(f"Megatron needs a seq_length that {multiple} divides on {layout}.")
        if self.cp_cut == PLURAL_CUT:
            return NO_PADDING
        return {"context_parallel_size": cp, "sequence_parallel_size": tp}


def stream_of(rows: list[Row]) -> list[list[int]]:
    """Return the rows as pretraining documents."""
    documents = [row["input_ids"] for row in rows]
    return documents * (2 if sum(map(len, documents)) < 2 else 1)  # A sample needs two tokens.


def messages_of(pack: list[Row]) -> list[dict[str, str]]:
    """Return a pack as SFTDataset's messages. A system message starts each row's conversation."""
    messages = []
    for row in pack:
        messages.append({"role": "system", "content": ""})
        labelled = zip(row["input_ids"], row["labels"], strict=True)
        for trained, turn in groupby(labelled, key=lambda pair: pair[1] != IGNORE):
            content = " ".join(str(token) for token, _ in turn)
            messages.append({"role": "assistant" if trained else "user", "content": content})
    return messages


def fitting_packs(rows: list[Row], seq_length: int, cp: int) -> list[list[Row]]:
    """Pack the rows, in order, into samples that fit `seq_length` when padded for CP.

    SFTDataset expects packs that were made to fit, and cuts only a conversation that cannot.
    """
    packs: list[list[Row]] = []
    room = 0
    for row in rows:
        padded = len(row["input_ids"]) + -len(row["input_ids"]) % (2 * cp if cp > 1 else 1)
        if padded > room or not packs:
            packs.append([])
            room = seq_length
        packs[-1].append(row)
        room -= padded
    return packs


def checkout_of(job: Job) -> Path | None:
    """Return the Megatron-LM checkout that the job names, or None."""
    if "checkout" not in job.settings:
        return None
    folder = Path(str(job.settings["checkout"])).expanduser().resolve()
    if not (folder / "megatron" / "core").is_dir():
        raise CannotCheck(f"{folder} is no Megatron-LM checkout: it has no megatron/core.")
    return folder


def script_of(job: Job) -> Path | None:
    """Return the entry script of the job's checkout, or None if the job names no checkout."""
    folder = checkout_of(job)
    return folder and folder / str(job.settings.get("script", "pretrain_gpt.py"))


class MegatronDriver(RecipeDriver):
    def __init__(self, job: Job, oldest: str = "0.17.0", *, for_models: bool = False) -> None:
        """Apply Megatron's stand-ins and import it. A release before `oldest` is unsupported."""
        checkout = checkout_of(job)
        if checkout and str(checkout) not in sys.path:
            sys.path.insert(0, str(checkout))
        self.setup = megatron_setup(job.layout, for_models=for_models)
        for call in self.setup:
            if call not in _applied:
                _applied.append(call)
                call()
        version = import_module("megatron.core.package_info").__version__
        if Version(version).release < Version(oldest).release:
            raise Unsupported(
                f"{job.target} needs megatron-core {oldest} or later, and this is {version}. "
                "Pin one: --with megatron-core==VERSION."
            )
        self.versions = {"megatron-core": version} | versions("torch")
        self.stand_ins = _borrow_dataset_helpers() if checkout else ()
        import_module("megatron.core.datasets.helpers")
        if job.layout.cp > 1 and not getattr(import_module("megatron.core.utils"), "tex", None):
            raise Unsupported("On a GPU, Megatron's CP cut needs TransformerEngine. Install it.")
        if has_trait(TRAINING_PACKAGE):
            import_module("megatron.training.datasets.sft_dataset")


def uses_transformer_engine() -> bool:
    return not device.on_cpu() and find_spec("transformer_engine") is not None


def megatron_setup(layout: Layout, *, for_models: bool = False) -> list[Recipe]:
    """Return the calls that apply the stand-ins. They come before Megatron's import."""
    calls = [Recipe.of(stand_ins.add_typing_override)]
    if layout.cp > 1 and device.on_cpu():
        calls.append(Recipe.of(stand_ins.use_plain_thd_index))
    if for_models and not uses_transformer_engine():
        calls.append(Recipe.of(stand_ins.complete_local_layers))
    if for_models and not (uses_transformer_engine() and find_spec("mamba_ssm")):
        calls.append(Recipe("seqcheck.targets.megatron.mamba_kernels", "use_plain_mamba", {}))
    return calls


def _borrow_dataset_helpers() -> tuple[str, ...]:
    """Load Megatron's compiled dataset helpers from a wheel, if the checkout has only their C++."""
    name = "megatron.core.datasets.helpers_cpp"
    if find_spec(name):
        return ()
    for folder in sys.path:
        spec = PathFinder.find_spec(name, [f"{folder}/megatron/core/datasets"])
        if spec and spec.loader:
            sys.modules[name] = module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
            return (
                "the datasets' compiled helpers are a wheel's, since the checkout's are not built",
            )
    raise CannotCheck(
        "The checkout's dataset helpers are not built. Run `make` in megatron/core/datasets, or "
        "borrow a wheel's: --with megatron-core==VERSION."
    )
