"""Run by torchrun for test_reproductions_on_ranks.py. It uses the libraries alone.

Each function shows a finding and then its workaround, and returns what this rank saw of both.
"""

import json
import os
import sys
from itertools import islice

import accelerate
import datasets
import deepspeed
import torch
import torch.distributed as dist
import transformers
from accelerate.data_loader import prepare_data_loader
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPDataLoaderAdapter
from tokenizers import Tokenizer, models
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset
from trl import DPOConfig, DPOTrainer
from trl.experimental.gkd import GKDConfig, GKDTrainer
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

FOLDER, RANK = sys.argv[1], int(os.environ["RANK"])
PLAIN = {"use_cpu": True, "bf16": False, "save_strategy": "no", "ddp_backend": "gloo"}


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(2))

    def __len__(self):
        return 2


def prepared(loader, **config):
    config = accelerate.DataLoaderConfiguration(**config)
    return accelerate.Accelerator(cpu=True, dataloader_config=config).prepare(loader)


def items(loader):
    return [
        int(item) for batch in loader for item in (batch["i"] if isinstance(batch, dict) else batch)
    ]


def seedable_sampler():
    def drawn(**config):
        accelerate.utils.set_seed(0, device_specific=True)
        loader = DataLoader(range(8), shuffle=True)
        return items(prepared(loader, use_seedable_sampler=True, **config))

    accelerate.Accelerator(cpu=True)
    return drawn(), drawn(data_seed=0)


def peers_shuffle():
    def drawn(**options):
        torch.manual_seed(RANK)
        loader = DataLoader(range(8), shuffle=True, **options)
        return items(prepare_data_loader(loader, torch_device_mesh=mesh, rng_types=["generator"]))

    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    return drawn(), drawn(generator=torch.Generator().manual_seed(0))


def batch_sampler():
    class Batches(BatchSampler):
        def set_epoch(self, epoch):
            self.order.set_epoch(epoch)

        def __init__(self):
            self.order, self.batch_size, self.drop_last = (
                DistributedSampler(range(8), 1, 0),
                1,
                False,
            )

        def __len__(self):
            return 8

        def __iter__(self):
            return ([index] for index in self.order)

    batches = Batches()
    loader = prepared(DataLoader(range(8), batch_sampler=batches))
    first = items(loader)
    loader.set_epoch(1)
    unchanged = items(loader) == first
    batches.set_epoch(1)
    return unchanged, items(loader) == first


def dispatched_resume():
    def rest(dispatch):
        loader = prepared(DataLoader(range(4)), dispatch_batches=dispatch)
        return items(accelerate.skip_first_batches(loader, 1))

    return rest(True), rest(False)


def sharded_stream():
    def steps(dispatch):
        stream = datasets.Dataset.from_dict({"i": range(3)}).to_iterable_dataset(2)
        return len(list(prepared(DataLoader(stream), dispatch_batches=dispatch)))

    return steps(False), steps(True)


def dispatched_workers():
    def seen(workers):
        stream = datasets.Dataset.from_dict({"i": range(6)}).to_iterable_dataset(2)
        loader = DataLoader(stream, batch_size=2, num_workers=workers)
        return items(prepared(loader, dispatch_batches=True, split_batches=True))

    return seen(2), seen(0)


def trainer_on(lengths, *, flat=False, streams=0, metrics=None, **options):
    """Also returns a list that gains the width of each batch that it trains on."""
    widths = []

    class Watched(transformers.Trainer):
        def training_step(self, model, inputs, *args):
            widths.append(inputs["input_ids"].shape[1])
            return super().training_step(model, inputs, *args)

    ids = [[1 + i % 7 for i in range(n)] for n in lengths]
    rows = datasets.Dataset.from_dict({"input_ids": ids, "labels": ids})
    rows = rows.to_iterable_dataset(streams) if streams else rows
    options = {"per_device_train_batch_size": 1, "save_steps": 1, "disable_tqdm": True} | options
    arguments = transformers.TrainingArguments(FOLDER, ddp_backend="gloo", use_cpu=True, **options)
    collator = transformers.DataCollatorWithFlattening() if flat else None
    return Watched(llama(), arguments, collator, rows, rows, compute_metrics=metrics), widths


def raised(call):
    try:
        call()
    except (RuntimeError, ValueError, FileNotFoundError) as error:
        return type(error).__name__
    return None


def trainer_on_a_stream():
    def first_batch(**config):
        made, _ = trainer_on([2, 3], streams=1, max_steps=1, accelerator_config=config)
        loader = made.get_train_dataloader()
        if config:
            return raised(lambda: list(loader))
        # Rank 0 fails as it joins the batches, before it would send any.
        return None if RANK else raised(lambda: next(iter(loader)))

    return first_batch(), first_batch(dispatch_batches=False)


def trainer_on_shards():
    def batches(shards):
        options = {
            "accelerator_config": {"dispatch_batches": False},
            "per_device_eval_batch_size": 1,
        }
        made, _ = trainer_on([2] * 12, streams=shards, max_steps=1, **options)
        return [
            len(list(each)) for each in (made.get_train_dataloader(), made.get_eval_dataloader())
        ]

    return batches(3), batches(4)


def flat_metrics():
    def targets(flat):
        def metrics(prediction):
            return {"targets": int((prediction.label_ids[:, 1:] >= 0).sum())}

        made, _ = trainer_on([3], flat=flat, metrics=metrics, per_device_eval_batch_size=2)
        return made.evaluate()["eval_targets"]

    return targets(True), targets(False)


def filled_evaluation():
    """The evaluation loss, over the largest loss that any row has."""
    rows = [torch.tensor([[1 + i % 7 for i in range(n)]]) for n in (2, 2, 40)]
    largest = max(llama()(ids, labels=ids).loss.item() for ids in rows)

    def share(**options):
        made, _ = trainer_on([2, 2, 40], per_device_eval_batch_size=1, **options)
        return made.evaluate()["eval_loss"] / largest

    return share(), share(average_tokens_across_devices=False)


def gathered_objects():
    def outcome(as_objects):
        made, _ = trainer_on(
            [3, 3], eval_use_gather_object=as_objects, per_device_eval_batch_size=1
        )
        return raised(made.evaluate)

    return outcome(True), outcome(False)


def rebalanced_resume():
    def goes_on(strategy):
        options = {"train_sampling_strategy": strategy, "num_train_epochs": 2}
        (first, whole), (second, rest) = (trainer_on(range(2, 10), **options) for _ in range(2))
        first.train()
        dist.barrier()
        second.train(f"{FOLDER}/checkpoint-5")
        return rest == whole[5:]

    return goes_on("batch_rebalance"), goes_on("random")


def dispatched_on(**sizes):
    """Accelerate dispatches a stream unless it is told not to."""
    mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    place = {"device": torch.device("cpu"), "put_on_device": True, "torch_device_mesh": mesh}
    return [
        items(prepare_data_loader(DataLoader(Stream()), dispatch_batches=dispatch, **place))
        for dispatch in (None, False)
    ]


def stream_under_cp():
    return dispatched_on(cp=2)


def stream_under_dp_and_tp():
    """The mesh needs only to have a TP axis, so two ranks can show it."""
    return dispatched_on(dp_shard=2, tp=1)


def short_stream():
    def outcome(dispatch):
        loader = prepared(DataLoader(Stream(), 2, drop_last=True), dispatch_batches=dispatch)
        try:
            return items(loader)
        except TypeError:
            return "TypeError"

    return outcome(None), outcome(False)


def lengths():
    def excess(rows, size, **config):
        loader = prepared(DataLoader(rows, size), dispatch_batches=False, **config)
        return len(loader) - sum(1 for _ in loader)

    uneven = {"even_batches": False}
    return (
        [
            excess(range(1), 2, split_batches=True, **uneven),
            excess(Stream(), 2, split_batches=True),
        ],
        [excess(range(1), 1, **uneven), excess(Stream(), 1)],
    )


def adapter(**options):
    collate = DataCollatorForLanguageModeling(0, return_position_ids=True, **options)
    loader = DataLoader([{"input_ids": [5, 6]}] * 2, collate_fn=collate)
    return UlyssesSPDataLoaderAdapter(loader, RANK, dist.group.WORLD, 2, "cpu")


def second_epoch():
    """Trainer asks for len() batches in each epoch. A plain loop asks until there are no more."""
    counted, drained = adapter(), adapter()
    return (
        [len(list(islice(counted, len(counted)))) for _ in range(2)],
        [len(list(drained)) for _ in range(2)],
    )


def flat_batches():
    def outcome(flat):
        try:
            return list(next(adapter(padding_free=flat))["input_ids"].shape)
        except IndexError:
            return "IndexError"

    return outcome(True), outcome(False)


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=16, num_hidden_layers=1, initializer_range=0.3, use_cache=False, **sizes
    )
    return transformers.LlamaForCausalLM(config)


def under_ulysses():
    """With a learning rate of 0, each logged loss can be held to the untouched model's."""
    ids = list(range(1, 9))
    rows = [
        {"input_ids": ids, "labels": [-100] * n + ids[n:], "position_ids": list(range(8))}
        for n in (2, 6)
    ]
    packed = rows[0] | {"position_ids": [0, 1, 2, 3] * 2, "labels": [-100] * 5 + ids[5:]}
    alone = [
        llama()(**{key: torch.tensor([value]) for key, value in row.items()}).loss.item()
        for row in (*rows, packed)
    ]
    os.environ.update(
        ACCELERATE_USE_DEEPSPEED="true",
        ACCELERATE_DEEPSPEED_ZERO_STAGE="2",
        ACCELERATE_USE_PARALLELISM_CONFIG="true",
        PARALLELISM_CONFIG_SP_SIZE="2",
        PARALLELISM_CONFIG_SP_SEQ_LENGTH_IS_VARIABLE="true",
        PARALLELISM_CONFIG_SP_ATTN_IMPLEMENTATION="sdpa",
    )
    arguments = transformers.TrainingArguments(
        FOLDER,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        optim="sgd",
        learning_rate=0.0,
        logging_steps=1,
        save_strategy="no",
        ddp_backend="gloo",
    )
    dataset = datasets.Dataset.from_list([*rows, packed, packed])
    trainer = transformers.Trainer(llama(), arguments, train_dataset=dataset)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history[:2]], alone


def digits():
    words = Tokenizer(models.WordLevel({str(token): token for token in range(8)}, "0"))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="1"
    )


def precomputed():
    def outcome(rows):
        arguments = DPOConfig(FOLDER, precompute_ref_log_probs=True, **PLAIN)
        given = {"train_dataset": rows, "processing_class": digits()}
        return raised(lambda: DPOTrainer(llama(), llama(), arguments, **given))

    pairs = datasets.Dataset.from_list([{"prompt": "2", "chosen": "3", "rejected": "4"}] * 2)
    if RANK == 0:
        pairs.save_to_disk(f"{FOLDER}/pairs")
    dist.barrier()
    return outcome(pairs), outcome(datasets.load_from_disk(f"{FOLDER}/pairs"))


def distilled():
    """The same row on both ranks. Its loss in the step, as a share of its loss alone."""
    row = {"prompt": "", "input_ids": [2, 3, 4, 1], "completion_mask": [0, 1, 1, 1]}

    def share(**options):
        student, teacher = llama(), llama()
        teacher.lm_head.weight.data.neg_()
        ids = torch.tensor([row["input_ids"]])
        scores = (model(ids).logits[0, :-1] for model in (student, teacher))
        alone = GKDTrainer.generalized_jsd_loss(*scores, reduction="sum").item() / 3
        arguments = GKDConfig(FOLDER, lmbda=0.0, max_steps=1, **PLAIN, **options)
        dataset = datasets.Dataset.from_list([row] * 16)
        trainer = GKDTrainer(
            student, teacher, arguments, train_dataset=dataset, processing_class=digits()
        )
        return round(trainer.train().training_loss / alone, 3)

    return share(), share(average_tokens_across_devices=False)


if __name__ == "__main__":
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    dist.init_process_group("gloo", f"file://{FOLDER}/store", rank=RANK, world_size=2)
    deepspeed.init_distributed("gloo")
    shown = (
        seedable_sampler, peers_shuffle, batch_sampler, dispatched_resume, sharded_stream, lengths,
        stream_under_cp, stream_under_dp_and_tp, short_stream, second_epoch, flat_batches,
        dispatched_workers, trainer_on_a_stream, flat_metrics, gathered_objects, rebalanced_resume,
        trainer_on_shards, filled_evaluation, precomputed, distilled, under_ulysses,
    )  # fmt: skip
    with open(f"{FOLDER}/{RANK}.json", "w") as file:
        json.dump({show.__name__: show() for show in shown}, file)
    dist.barrier()
