"""The recipe of megatron.train: one step of a real model, under the real schedule."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper
from megatron.core.utils import get_attr_wrapped_model

from seqcheck.exact.megatron_documents_alone import compare_with_documents_alone, watching
from seqcheck.targets.megatron.entry import (
    GetBatch,
    Loader,
    get_batch,
    indices_of_rank,
    micro_batches,
    on_one_rank,
    start_job,
    with_packed_seq_params,
)
from seqcheck.targets.recipe import Record
from seqcheck.tiny.megatron_models import checkpoint_pieces, set_weights, tiny_chunks

ForwardStep = Callable[[Any, Loader, Any], tuple[Any, Callable[..., Any]]]
"""Megatron's `forward_step(data_iterator, model)`, with the job's arguments put first."""
MODELS: dict[str, Any] = {}
"""The models built so far. No optimizer changes them, so they are kept from case to case."""


def forward_step(
    args: Any, loader: Loader, model: Any, get_batch: GetBatch = get_batch
) -> tuple[Any, Callable[..., Any]]:
    """Run the model on one micro-batch, as pretrain_gpt.py and pretrain_hybrid.py do."""
    vp_stage = get_attr_wrapped_model(model, "vp_stage")
    batch = with_packed_seq_params(get_batch(loader, args, vp_stage), args)
    inputs = (batch.get(key) for key in ("tokens", "position_ids", "attention_mask"))
    named = {key: batch.get(key) for key in ("labels", "loss_mask", "packed_seq_params")}
    return model(*inputs, **named), partial(masked_loss, named["loss_mask"])


def masked_loss(mask: Any, losses: Any) -> tuple[Any, Any, dict[str, Any]]:
    total = (losses.float().ravel() * mask.ravel()).sum()
    count = mask.sum().int()
    return total, count, {"lm loss": torch.stack([total.detach(), count])}


def on_first_rank(value: Any) -> Any:
    """Return every rank's value on the first rank, and None on the others."""
    values = None if dist.get_rank() else [None] * dist.get_world_size()
    dist.gather_object(value, values)
    return values


def model_for(args: Any) -> Any:
    """Return the job's model, which is built once.

    It has this rank's `chunks`, the same `wrapped` in Megatron's DDP, and on the first rank the
    `whole` model with no parallelism. `places` holds what `set_weights` returned on each rank, and
    `whole_places` what it returned for the whole model.
    """
    key = repr([v for k, v in vars(args).items() if k not in ("seq_length", "micro_batch_size")])
    if key not in MODELS:
        model = MODELS[key] = SimpleNamespace(chunks=tiny_chunks(args), whole=None)
        shapes: list[dict[str, Any]] = [{}]
        if dist.get_rank() == 0:
            with on_one_rank():
                (model.whole,) = tiny_chunks(args, alone=True)
                shapes[0] = {p.key: p.global_shape for p in checkpoint_pieces([model.whole])}
                model.whole_places = set_weights([model.whole], shapes[0])
        dist.broadcast_object_list(shapes)
        model.shapes = shapes[0]
        model.places = on_first_rank(set_weights(model.chunks, model.shapes))
        reduction = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
        model.wrapped = [DistributedDataParallel(c.config, reduction, c) for c in model.chunks]
    return MODELS[key]


def train_step(
    record: Record,
    data: dict[str, Any],
    arguments: dict[str, Any],
    loads_on_every_rank: bool = False,
    forward_step: ForwardStep = forward_step,
    setup: Callable[[], object] = lambda: None,
) -> None:
    """Run one step, and record the `weights` of this rank's part of the model.

    The first rank also records the step, as `compare_with_documents_alone` gives it.
    """
    args = start_job(arguments, for_model=True)
    model_parallel_cuda_manual_seed(1234)  # Megatron's own start-up does this, with this seed.
    setup()
    record.is_building = True
    model = model_for(args)
    record.is_building = False
    record.weights = [weight for chunk in model.chunks for weight in chunk.parameters()]
    MTPLossLoggingHelper.tracker.clear()  # As logging the last step would have.
    stage, peer, tp_rank = indices_of_rank()
    replica, cp_rank = divmod(peer, args.context_parallel_size)
    batches: Any = None
    if tp_rank == 0 or loads_on_every_rank:
        batches = micro_batches(args, data)
    own = batches and batches[replica :: args.data_parallel_size]
    if own and not (stage or cp_rank or tp_rank):
        for batch in own:
            record.add_collated(batch)
    seen = run_schedule(args, model, own, forward_step)
    everyone = on_first_rank(seen | {"place": (stage, replica, cp_rank, tp_rank)})
    if model.whole:
        with on_one_rank():
            record.steps.append(compare_with_documents_alone(args, model, batches, everyone))


def run_schedule(args: Any, model: Any, batches: Any, forward_step: ForwardStep) -> dict[str, Any]:
    """Run the step, and return what this rank saw.

    That is its `gradient` and, for each micro-batch, the `tokens`, the `losses`, and the `hidden`
    states after each chunk's last layer.
    """
    tokens = []

    def note_tokens(chunk: Any, given: tuple[Any, ...], named: dict[str, Any]) -> None:
        if chunk.pre_process:
            tokens.append((given[0] if given else named["input_ids"]).cpu().numpy())

    last_layers = [chunk.decoder.layers[-1] for chunk in model.chunks if chunk.decoder.layers]
    hook = model.chunks[0].register_forward_pre_hook(note_tokens, with_kwargs=True)
    with hook, watching(last_layers) as hidden:
        reports = forward_backward(args, model.wrapped, batches, forward_step)
    losses: list[Any] = [report.get("lm loss") for report in reports if isinstance(report, dict)]
    gradients = [p.main_grad.ravel() for chunk in model.chunks for p in chunk.parameters()]
    return {
        "tokens": tokens,
        "hidden": hidden,
        "losses": [each.tolist() for each in losses if torch.is_tensor(each) and each.numel() == 2],
        "gradient": torch.cat(gradients).cpu().numpy(),
    }


def forward_backward(args: Any, wrapped: list[Any], batches: Any, forward_step: ForwardStep) -> Any:
    """Run Megatron's schedule from zeroed gradients. A rank with no loader has no `batches`."""
    for chunk in wrapped:
        chunk.zero_grad_buffer()
    return get_forward_backward_func()(
        forward_step_func=partial(forward_step, args),
        data_iterator=[batches and map(dict, batches) for _ in wrapped],
        model=wrapped,
        num_microbatches=args.micro_batches,
        seq_length=args.seq_length,
        micro_batch_size=args.micro_batch_size,
        forward_only=False,
    )
