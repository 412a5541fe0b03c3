"""Megatron's GPTDataset and SFTDataset, over real data files."""

from dataclasses import dataclass, fields

from seqcheck.core.case import Case
from seqcheck.core.observation import Encoding, Observation, Recipe
from seqcheck.core.options import PAD_TOKEN_ID, REUSED, Options, like, option
from seqcheck.core.policy import Policy
from seqcheck.core.spec import Inputs, TargetSpec
from seqcheck.targets.collator_calls import pad_id
from seqcheck.targets.config_fields import unknown_settings, with_fields
from seqcheck.targets.driver import BuiltIn, Job, versions
from seqcheck.targets.megatron.jobs import (
    SFT_TOKENIZER,
    MegatronDriver,
    fitting_packs,
    messages_of,
)
from seqcheck.targets.megatron.megatron_releases import TRAINING_PACKAGE, has_trait
from seqcheck.targets.megatron.sparse import holes_are_free
from seqcheck.trace.rows import token_rows
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS, PAD

GPT = {"dataset": ("gpt",)}
SFT = {"dataset": ("sft",)}
FIRST_READS = 24
"""How many samples are each tried as the first to be read, for the rule `pure`."""
PACKING = "for SFT, seqcheck packs the conversations into samples that fit"
FILLER = "filler is a hole in the data file; in an epoch, only the traced part of a sample is read"
NO_FILLER = "no documents lie at large offsets, since the temporary folder has no sparse files"
MARKS = tuple((1 << bits) - 3 for bits in (30, 31, 32))
"""Documents that start here straddle 2^31 or 2^32: in tokens, or in bytes of either dtype."""
WIDE_SAMPLES = {"create_attention_mask": (False,), "inter_document_masking": (False,)}
"""A dense mask of a wide sample would not fit in memory, and its boundaries cannot be cropped."""
EXCLUDED = {
    "another option varies it": """
        sequence_length tokenizer reset_position_ids reset_attention_mask token_dtype_code
    """,
    "it chooses among datasets and splits, and seqcheck reads one split of one": """
        blend blend_per_split split split_matrix multiple_validation_sets full_validation
        mid_level_dataset_surplus sequences_per_dataset random_seed
    """,
    "it is about caches and threads while indexes are built": """
        path_to_cache object_storage_cache_path fast_cache_load defer_npy_index_mmap
        num_dataset_builder_threads
    """,
    "it is for mock data": """
        mock sft_mock_dataset_config_json varlen_mock_dataset_config_json varlen_sbhd_validation
    """,
    "it sets the multiple that documents are padded to for a layout, which megatron.batch runs": """
        data_parallel_size sequence_parallel_size hybrid_context_parallel dynamic_context_parallel
    """,
    "its other value is documented to give up tokens or targets": """
        drop_last_partial_validation_sequence add_extra_token_to_sequence allow_ambiguous_pad_tokens
    """,
}


@dataclass(frozen=True, kw_only=True)
class DatasetOptions(Options):
    dataset: str = option("gpt", "sft")
    seq_length: int = option(8, 4, 12, 16, size=True)
    create_attention_mask: bool = option(False, True, needs=GPT)
    reset_at_eod: bool = option(False, True, needs=GPT)
    eod_mask_loss: bool = option(False, True, needs=GPT)
    inter_document_masking: bool = option(False, True, needs=GPT | {"reset_at_eod": (False,)})
    tokens_before: int = option(0, *MARKS, size=True, needs=GPT)
    filler: str = option("other_split", "before", "around", needs=GPT | WIDE_SAMPLES)
    token_dtype: str = option("int32", "uint16", needs=GPT)
    merged: bool = option(False, True, needs=GPT)
    mmap_bin_files: bool = option(True, False, needs=GPT)
    context_parallel_size: int = option(1, 2, needs=SFT)
    pad_token_id: int | str = like(PAD_TOKEN_ID)
    reused: bool = like(REUSED)
    checkout: str | None = option(None, open=True)


class Datasets(MegatronDriver):
    def __init__(self, job: Job) -> None:
        super().__init__(job, "0.14.0")
        from megatron.core.datasets.gpt_dataset import GPTDatasetConfig

        from seqcheck.targets.megatron import dataset_recipes  # noqa: F401

        has_sft = has_trait(TRAINING_PACKAGE)
        names = [field.name for field in fields(GPTDatasetConfig)]
        sparse = holes_are_free(4 * max(MARKS))
        self.stand_ins += (FILLER if sparse else NO_FILLER,)
        spec = TargetSpec(
            options=DatasetOptions.offered(
                dataset=has_sft or ("gpt",),
                inter_document_masking="inter_document_masking" in names or (False,),
                tokens_before=sparse,
            ),
            max_examples=120,
            inputs=Inputs(longest_row=0, empty_rows=False),
            versions=self.versions | versions("datasets"),
            stand_ins=self.stand_ins + ((SFT_TOKENIZER, PACKING) if has_sft else ()),
        )
        self.spec = with_fields(spec, names, DatasetOptions, EXCLUDED)

    def plan(self, case: Case) -> tuple[Observation, Recipe]:
        from seqcheck.targets.megatron import dataset_recipes

        options = DatasetOptions.of(self.spec.values(case))
        gpt = options.dataset == "gpt"
        pad = pad_id(case.options, EOS)
        policy = Policy(
            # With filler in the epoch, all the documents are in one wide sample.
            max_length=options.seq_length if options.filler == "other_split" else case.size,
            cross_documents=gpt,
            packs=False,
            # A stream of one token predicts nothing, and makes no sample.
            drops_unsupervised=gpt and case.size == 1,
        )
        encoding = Encoding(
            eos_token_id=EOS,
            supervise="all" if gpt else "completions",
            # GPTDataset hands its padding on as 0, whatever the tokenizer's pad id.
            pad_ids=(pad, PAD) if gpt else (pad,),
        )
        rows = token_rows(Source(case, encoding, policy))
        common = unknown_settings(self.spec, case.options) | {
            "first_reads": FIRST_READS if options.reused else 0,
            "seq_length": options.seq_length,
        }
        seen = Observation(policy=policy.declaring(case.declared), encoding=encoding)
        if not gpt:
            packs = fitting_packs(rows, options.seq_length, options.context_parallel_size)
            return seen, Recipe.of(
                dataset_recipes.read_sft_dataset,
                samples=[messages_of(pack) for pack in packs],
                pad=pad,
                context_parallel_size=options.context_parallel_size,
                **common,
            )
        documents = [row["input_ids"] for row in rows]
        fits_uint16 = max(map(max, documents)) < 1 << 16
        return seen, Recipe.of(
            dataset_recipes.read_gpt_dataset,
            documents=documents,
            tokens_before=options.tokens_before,
            filler=options.filler,
            token_dtype=options.token_dtype if fits_uint16 else "int32",
            merged=options.merged,
            mmap_bin_files=options.mmap_bin_files,
            # Most pretraining tokenizers have no pad token, so that stands for the default.
            pad=None if pad == PAD else pad,
            reset_position_ids=options.reset_at_eod,
            reset_attention_mask=options.reset_at_eod,
            create_attention_mask=options.create_attention_mask,
            eod_mask_loss=options.eod_mask_loss,
            inter_document_masking=options.inter_document_masking,
            **common,
        )


TARGET = BuiltIn(
    name="megatron.dataset",
    summary="GPTDataset and SFTDataset, over real data files",
    load=Datasets,
    libraries=("megatron-core", "datasets"),
    needs_gpus=True,
    extra="megatron",
    code_settings=("checkout",),
)
