"""Calls of every function of the reference, which show whether a mutant changes an output.

They share no code with seqcheck's generators or targets. Some are invalid, and must be refused.
"""

import random

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist

from seqcheck import Layout, reference

draw = random.Random(0)


def calls():
    """(name, arguments, keywords) for each call."""
    makers = [_sft, _sft, _sft, _prompted, _pack, _pack, _shard, _shard, _unshard, _columns]
    makers += [_loss, _metadata, _stages, _activations]
    return [make() for _ in range(80) for make in makers] + _malformed()


def outcome(call):
    """Whether it was refused; then the exact result or error, and what is left of the input."""
    name, arguments, keywords = call
    try:
        return (
            False,
            exactly(getattr(reference, name)(*arguments, **keywords)),
            exactly(arguments[0]),
        )
    except Exception as error:
        return True, type(error).__name__, str(error)


def exactly(value):
    """Equal only for values of the same types, dtypes, shapes and contents."""
    if isinstance(value, np.ndarray | torch.Tensor):
        array = np.asarray(value)
        return type(value).__name__, array.dtype.str, array.shape, hash(array.tobytes())
    if isinstance(value, pa.Table | pa.RecordBatch):
        return str(value.schema), hash(str(value.to_pydict()))
    if isinstance(value, dict):
        return sorted((key, exactly(item)) for key, item in value.items())
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int):
        return [exactly(item) for item in value]
    return hash(repr(value))


def _some(**choices):
    """Each keyword is left at its default about half the time."""
    return {name: draw.choice(values) for name, values in choices.items() if draw.random() < 0.55}


def _lengths():
    choices = draw.choice([range(10), range(1, 10), range(1, 4), [4], range(90, 200)])
    return draw.choices(choices, k=draw.choice([0, 1, 2, 3, 3, 5, 9, 14]))


def _ids(count):
    return draw.choices(range(5000), k=count)


def _bits(count):
    return draw.choices([0, 1, 1], k=count)


def _held(columns):
    """The same columns, in one of the forms that the reference takes."""
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    form = draw.choice(
        ["rows", "tuples", "arrays", "tensors", "columns", "arrow", "arrow", "arrow"]
    )
    if form == "arrow" and rows:
        return _arrow(columns)
    convert = {"tuples": tuple, "arrays": np.array, "tensors": torch.LongTensor}.get(form, list)
    if form == "columns" or not rows:
        return columns
    return [{k: convert(v) if isinstance(v, list) else v for k, v in row.items()} for row in rows]


def _arrow(columns):
    item = draw.choice([pa.int32(), pa.int64()])
    form = draw.choice(["table", "batch", "slice", "after nulls", "chunks", "fixed", "fixed"])
    arrays = {}
    for name, cells in columns.items():
        if name == "label":
            kind, extra = pa.bool_(), True
        elif form == "fixed" and len({*map(len, cells)}) == 1 and cells[0]:
            kind, extra = pa.list_(item, len(cells[0])), cells[0]
        else:
            kind, extra = pa.list_(item), [9, None if form == "after nulls" else 9]
        before = [extra] if form in ("slice", "after nulls") else []
        arrays[name] = pa.array(before + cells, kind)[len(before) :]
    if form == "batch":
        return pa.RecordBatch.from_pydict(arrays)
    table = pa.table(arrays)
    return pa.concat_tables([table[:1], table[1:]]) if form == "chunks" else table


def _token_columns():
    lengths = _lengths()
    columns = {"input_ids": [_ids(n) for n in lengths]}
    if draw.random() < 0.5:
        columns["labels"] = [[draw.choice([t, t, -100]) for t in r] for r in columns["input_ids"]]
    for name in _some(completion_mask=[1], assistant_masks=[1]):
        columns[name] = [_bits(n) for n in lengths]
    return columns


def _collation():
    return _some(
        pad_token_id=[0, 3], max_length=[None, 1, 4, 9, 150], pad_to_multiple_of=[1, 2, 3, 8],
        truncation_mode=["keep_start", "keep_end"], padding_side=["right", "left"],
        return_tensors=["np", "pt"],
    )  # fmt: skip


def _parts(length):
    cuts = sorted(draw.choices(range(length + 1), k=draw.randrange(3)))
    return np.diff([0, *cuts, length]).tolist()


def _sft():
    columns, options = _token_columns(), _collation() | _some(padding_free=[True, True, False])
    if draw.random() < 0.3:
        columns["seq_lengths"] = [_parts(len(row)) for row in columns["input_ids"]]
    if options.get("padding_free") or draw.random() < 0.05:
        options |= _some(pad_documents_to_multiple_of=[1, 2, 4])
    return "collate_sft", (_held(columns),), options


def _prompted():
    lengths, paired = _lengths(), draw.random() < 0.5
    keys = ("chosen_ids", "rejected_ids") if paired else ("completion_ids",)
    columns = {key: [_ids(draw.choice(lengths)) for _ in lengths] for key in ("prompt_ids", *keys)}
    if not paired:
        columns["label"] = [bool(bit) for bit in _bits(len(lengths))]
    return "collate_preference" if paired else "collate_unpaired", (_held(columns),), _collation()


def _pack():
    options = _some(
        strategy=["best_fit", "wrapped"], overflow=["cut", "split", "drop"], window=[1, 2, 4]
    )
    limit = draw.choice([1, 3, 5, 8, 8, 12, 150])
    return "pack", (_held(_token_columns()),), options | {"max_length": limit}


def _batch(rows, lengths):
    """Documents of these lengths in each row, under one of the conventions."""
    shape = (rows, sum(lengths))
    ids, bits = (np.reshape(make(rows * shape[1]), shape) for make in (_ids, _bits))
    keys = draw.choice([
        "input_ids labels", "input_ids labels", "input_ids shift_labels", "tokens labels loss_mask",
        "input_ids completion_mask", "input_ids labels loss_mask", "labels loss_mask", "labels",
        "input_ids", "tokens labels", "shift_labels", "position_ids", "",
    ])  # fmt: skip
    values = {"labels": np.where(bits[:, ::-1], ids, -100), "shift_labels": ids + 1}
    batch = {key: bits if "mask" in key else values.get(key, ids) for key in keys.split()}
    offsets = np.cumsum([0, *lengths * rows]).astype(np.int32)
    mask = np.sort(bits, axis=1)
    extras = [
        {"position_ids": ids % 7}, {"position_ids": ids[:1] % 7}, {"attention_mask": mask},
        {"attention_mask": np.tri(shape[1], dtype=bool) & (bits[:, None, None] > 0)},
        {"cu_seqlens": offsets, "max_seqlen": max(lengths)}, {"cu_seqlens": offsets[None]},
        {"cu_seqlens": offsets - np.arange(len(offsets)), "cu_seqlens_padded": offsets},
        {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 4, "max_length_k": 4},
        {"seq_idx": bits.cumsum(1)}, {"weights": bits / 2, "source": "web", "unused": None},
    ]  # fmt: skip
    for extra in draw.sample(extras, draw.randrange(4)):
        batch |= extra
    convert = draw.choice([np.array, np.array, torch.tensor, np.ndarray.tolist])
    return {k: convert(v.copy()) if isinstance(v, np.ndarray) else v for k, v in batch.items()}


def _layout():
    return Layout(**_some(dp=[2], tp=[2, 3], pp=[2, 3], cp=[2, 2, 3], sp=[2]))


def _cutting():
    layout, cut = _layout(), _some(cut=["zigzag", "per_document", "contiguous"])
    unit = draw.choice([2, 2, 2, 2, 1]) * layout.cp * layout.sp * layout.dp
    lengths = [unit * draw.randint(1, 2) - (draw.random() < 0.04) or 1 for _ in range(3)]
    return layout, cut, lengths[: draw.randint(1, 3)], _some(local_cp_size=[None, 1, 2, layout.cp])


def _shard():
    layout, cut, lengths, hybrid = _cutting()
    batch = _batch(draw.choice([1, 1, 2]), lengths) | hybrid
    if cut.get("cut") == "per_document" and draw.random() < 0.8:
        batch.setdefault("cu_seqlens", np.cumsum([0, *lengths]))
    return "shard", (batch, layout, draw.randrange(layout.world_size)), cut


def _unshard():
    _, (batch, layout, _), cut = _shard()
    try:
        shards = {r: reference.shard(batch, layout, r, **cut) for r in range(layout.world_size)}
    except ValueError:
        return "unshard", ({}, layout), cut
    if draw.random() < 0.1:
        shards = {0: shards[0]}
    return "unshard", (shards, layout), cut


def _columns():
    layout, cut, lengths, hybrid = _cutting()
    options = cut | hybrid | _some(cu_seqlens=[np.cumsum([0, *lengths]).tolist()])
    return "shard_columns", (sum(lengths), layout, draw.randrange(layout.world_size)), options


def _loss():
    batches = [_batch(draw.randint(1, 2), [draw.randint(1, 4)]) for _ in range(draw.randint(1, 3))]
    if draw.random() < 0.3:
        return "shift_labels", (batches[0],), {}
    return "loss_weights", (batches,), _some(loss=["token_mean", "batch_mean", "batch_mean"])


def _metadata():
    lengths = draw.choices(range(1, 5), k=draw.randint(1, 4))
    total = sum(lengths) + draw.choice([0, 0, 3, -1])
    if draw.random() < 0.2:
        return "seq_idx", (np.cumsum([0, *lengths, 0]).tolist(), total), {}
    batch = _some(cu_seqlens=[np.cumsum([0, *lengths])], local_cp_size=[2, [2]])
    return "packed_seq_params", (batch | _batch(1, lengths),), _some(total_tokens=[total])


def _stages():
    layout = _layout()
    options = _some(virtual_stage=[0, 1], virtual_stages=[1, 2, 2], mtp=[False, True])
    batch = _batch(1, [2, 1]) | _some(local_cp_size=[2])
    return "stage_fields", (batch, layout, draw.randrange(layout.world_size)), options


def _activations():
    layout, axis = _layout(), _some(axis=[0, 1])
    array = np.arange(36).reshape(draw.choice([(6, 6), (6, 6), (4, 9)]))
    if draw.random() < 0.3:
        return "gather_activations", ([array, array + 36],), axis
    return "split_activations", (array, layout, draw.randrange(layout.world_size)), axis


def _malformed():
    good, pair = (
        [{"input_ids": [5, 6]}],
        [{"prompt_ids": [5], "chosen_ids": [], "rejected_ids": []}],
    )
    cells = [5, [0.5], [[5]], np.array([0.5]), np.array([[5]])]
    rows = [[{"input_ids": cell}] for cell in cells] + [[], [{}], [good[0] | {"labels": [5]}]]
    rows += [pa.table({"input_ids": column}) for column in ([[5], None], [[5, None]], [[0.5]])]
    rows += [[good[0] | {"seq_lengths": lengths}] for lengths in ([1], [3, -1])]
    sizes = ["max_length", "pad_to_multiple_of", "pad_documents_to_multiple_of"]
    names = [*sizes, "truncation_mode", "padding_side", "return_tensors"]
    offsets, layout = ([1, 8], [0, 4], [0, 12, 8]), Layout(cp=2)
    return [
        *(("collate_sft", (bad,), {}) for bad in rows),
        *(("collate_sft", (good,), {name: value}) for name in names for value in (0, 1.5)),
        *(("pack", (good,), {"max_length": 4, n: 0}) for n in ("strategy", "overflow", "window")),
        ("pack", (good,), {"max_length": None}),
        ("collate_preference", (pair,), {"padding_side": "top"}),
        ("loss_weights", ([],), {"loss": "sum"}),
        *(("seq_idx", (bad, 8), {}) for bad in offsets),
        *(
            ("shard_columns", (8, layout, 0), {"cut": "per_document", "cu_seqlens": o})
            for o in offsets
        ),
        *(("shard_columns", (8, layout, 0), o) for o in ({"cut": "x"}, {"local_cp_size": 0})),
        *(("shard", ({"tokens": [[5] * 4], "labels": bad}, layout, 0), {}) for bad in ([5], [[5]])),
    ]


def broadcasts(rank):
    """Outcomes on one of three ranks: in the world, in a subgroup, and with no batch."""
    batch = {
        "input_ids": np.arange(6).reshape(2, 3), "turned": torch.arange(6.0).reshape(2, 3).T,
        "none": None, "empty": np.zeros((0, 2), np.int32), "list": [1, 2], "int": 3, "str": "thd",
        "float": 0.5, "mask": np.array([True, False]),
    }  # fmt: skip
    group = dist.new_group([1, 2])
    calls = [("broadcast_batch", (None if rank else batch,), {})]
    if rank > 0:
        calls.append(("broadcast_batch", (batch if rank == 1 else {"own": 1}, group), {}))
    return [outcome(call) for call in [*calls, ("broadcast_batch", (None,), {})]]
