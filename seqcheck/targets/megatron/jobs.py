"""What Megatron's targets share without importing it: a job's options, and its rows as samples."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

from seqcheck.core.errors import CannotCheck
from seqcheck.core.layout import Layout
from seqcheck.core.options import Option, Options, option
from seqcheck.targets.megatron.releases import BROADCAST_IN_CORE, PADDING_CUT, has_trait
from seqcheck.trace.rows import Row
from seqcheck.trace.vocabulary import IGNORE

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

    def arguments(self, layout: Layout) -> dict[str, Any]:
        """Return the job's arguments. All but `pad_in_cut` are Megatron's own."""
        return {
            "sft": self.mode != "pretraining",
            "hybrid_context_parallel": self.mode == "hybrid",
            "dynamic_context_parallel": self.mode == "hybrid",
            "create_attention_mask_in_dataloader": False,
            "micro_batch_size": self.micro_batch_size,
            "seq_length": self.seq_length,
            "tensor_model_parallel_size": layout.tp,
            "context_parallel_size": layout.cp,
            "pipeline_model_parallel_size": layout.pp,
            "virtual_pipeline_model_parallel_size": self.virtual_stages
            if self.virtual_stages > 1
            else None,
            "sequence_parallel": self.sequence_parallel,
            "mtp_num_layers": 1 if self.mtp else None,
            "is_hybrid_model": self.model == "mamba",
            "pad_in_cut": self.cp_cut == PLURAL_CUT,
        }

    def padding(self, layout: Layout, cp: int) -> dict[str, int]:
        """Return the CP and TP sizes for which SFTDataset pads each document.

        Raise if `seq_length` cannot be cut over those ranks.
        """
        tp = layout.tp if self.sequence_parallel else 1
        multiple = tp * (2 * cp if cp > 1 else 1)
        if self.seq_length % multiple:
            raise CannotCheck(f"Megatron needs a seq_length that {multiple} divides on {layout}.")
        if self.cp_cut == PLURAL_CUT:
            return {"pad_for_cp": 1}
        return {"pad_for_cp": cp, "pad_for_tp": tp}


def stream_of(rows: list[dict[str, Any]]) -> list[list[int]]:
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
