"""Megatron's GPTDataset and SFTDataset, over small real data files."""

import copy
import tempfile
from pathlib import Path
from typing import Any

from seqcheck.core.case import Case
from seqcheck.core.observation import Encoding, Observation, Snapshot
from seqcheck.core.options import PAD_TOKEN_ID, REUSED, Option, flag
from seqcheck.core.policy import Policy
from seqcheck.core.spec import Inputs, TargetSpec
from seqcheck.targets.calls import pad_id
from seqcheck.targets.driver import BuiltIn, Job, catching_crash, versions
from seqcheck.targets.megatron.loading import import_megatron
from seqcheck.trace.rows import Row, token_rows
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS, PAD

GPT, SFT = ("gpt",), ("sft",)
FIRST_READS = 24
"""For `pure`, each of so many samples is tried as the one that is read first."""


class Datasets:
    def __init__(self, job: Job) -> None:
        found, described = import_megatron(job, "0.14.0")
        from seqcheck.targets.megatron import data

        has_sft = data.sft_module() is not None
        masks_documents = "inter_document_masking" in data.GPT_SETTINGS
        self.spec = TargetSpec(
            options=(
                Option("dataset", GPT + SFT * has_sft),
                Option("seq_length", (8, 4, 12, 16), size=True),
                flag("create_attention_mask", dataset=GPT),
                flag("reset_at_eod", dataset=GPT),
                flag("eod_mask_loss", dataset=GPT),
                Option(
                    "inter_document_masking",
                    (False, True)[: 1 + masks_documents],
                    needs={"dataset": GPT, "reset_at_eod": (False,)},
                ),
                Option("context_parallel_size", (1, 2), needs={"dataset": SFT}),
                PAD_TOKEN_ID,
                REUSED,
                Option("checkout", (None,), open=True),
            ),
            max_examples=120,
            inputs=Inputs(longest_row=0, empty_rows=False),
            versions=found | versions("datasets"),
            stand_ins=described,
        )

    def observe(self, case: Case, rank: int = 0) -> Observation:
        values: dict[str, Any] = self.spec.values(case)
        streamed = values["dataset"] == "gpt"
        policy = Policy(
            max_length=values["seq_length"],
            cross_documents=streamed,
            packs=False,
            # A stream of one token predicts nothing, and makes no sample.
            drops_unsupervised=streamed and case.size == 1,
        )
        encoding = Encoding(
            eos_token_id=EOS,
            supervise="all" if streamed else "completions",
            # GPTDataset hands its padding on as 0, whatever the tokenizer's pad id.
            pad_ids=(pad_id(values, EOS), *[PAD] * streamed),
        )
        seen = Observation(policy=policy.declaring(case.declared), encoding=encoding)
        rows = token_rows(Source(case, encoding, policy))
        with tempfile.TemporaryDirectory() as folder, catching_crash(seen):
            unread = _dataset(rows, Path(folder), values)
            samples = range(len(unread))
            seen.collated = [_sample(copy.copy(unread), index) for index in samples]
            for first in samples[:FIRST_READS] if values["reused"] else ():
                dataset = copy.copy(unread)
                dataset[first]
                again = [_sample(dataset, index) for index in samples]
                if not all(map(Snapshot.same_as, again, seen.collated)):
                    seen.collated = again
                    break
        return seen


def _sample(dataset: Any, index: int) -> Snapshot:
    from seqcheck.targets.megatron import data

    return Snapshot.of(data.collated(dataset, range(index, index + 1)))


def _dataset(rows: list[Row], folder: Path, values: dict[str, Any]) -> Any:
    from seqcheck.targets.megatron import data

    length, pad = values["seq_length"], pad_id(values, EOS)
    if values["dataset"] == "gpt":
        resets = dict.fromkeys(
            ("reset_position_ids", "reset_attention_mask"), values["reset_at_eod"]
        )
        passed = {
            name: values[name]
            for name in ("create_attention_mask", "eod_mask_loss", "inter_document_masking")
        }
        # Most pretraining tokenizers have no pad token, so that stands for the default.
        return data.gpt(
            rows, folder, length, None, pad=None if pad == PAD else pad, **resets, **passed
        )
    import datasets

    datasets.config.HF_DATASETS_CACHE = folder
    size = values["context_parallel_size"]
    return data.sft(packs_of(rows, values), folder, length, pad=pad, context_parallel_size=size)


def packs_of(rows: list[Row], values: dict[str, Any]) -> list[list[Row]]:
    """SFTDataset is given packs that were made to fit, and cuts only a conversation that cannot."""
    size, length = values["context_parallel_size"], values["seq_length"]
    packs: list[list[Row]] = []
    room = 0
    for row in rows:
        padded = len(row["input_ids"]) + -len(row["input_ids"]) % (2 * size if size > 1 else 1)
        if padded > room:
            packs.append([])
            room = length
        packs[-1].append(row)
        room -= padded
    return packs


TARGET = BuiltIn(
    name="megatron.dataset",
    summary="GPTDataset and SFTDataset, over real data files",
    load=Datasets,
    libraries=("megatron-core", "datasets"),
    extra="megatron",
    code_settings=("checkout",),
)
