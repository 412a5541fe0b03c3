"""A Megatron `forward_step` for pipelines, on packed or plain rows. It has no TP and no CP.

seqcheck check megatron.train --with megatron-core==0.21.0 --layout pp=3 \
    --set forward_step=examples/forward_step.py:forward_step --set micro_batch_size=1
"""

from megatron.core.packed_seq_params import PackedSeqParams


def forward_step(data_iterator, model):
    batch = {key: value.cuda() for key, value in next(data_iterator).items()}
    params = None
    if "cu_seqlens" in batch:
        offsets, longest = batch["cu_seqlens"][0].unique_consecutive(), int(batch["max_seqlen"])
        params = PackedSeqParams("thd", offsets, offsets, None, None, longest, longest)
    mask = batch["loss_mask"]
    named = {"labels": batch["labels"], "loss_mask": mask, "packed_seq_params": params}
    output = model(batch["tokens"], batch["position_ids"], None, **named)
    return output, lambda losses: ((losses * mask).sum(), mask.sum().int(), {})
