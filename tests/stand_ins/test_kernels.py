"""The plain kernels against formulas that take one query at a time, with their gradients."""

from itertools import accumulate, pairwise, product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import flex_attention as real_flex

from seqcheck.stand_ins.gpu import attention, deepspeed_ops, flash_attention

SIZE = 4
quick = settings(max_examples=25)
lengths = st.lists(st.integers(1, 5), min_size=1, max_size=3)
windows = st.tuples(st.integers(-1, 3), st.integers(-1, 3))
heads = st.sampled_from([(1, 1), (2, 1), (4, 2)])


def drawn(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).double().requires_grad_() for shape in shapes]


def naive(q, k, v, sees, score=lambda value, head, i, j: value, scale=SIZE**-0.5):
    """Attention on [tokens, heads, size], where query `i` sees key `j` if `sees(i, j)`."""
    out = q * 0 + (k.sum() + v.sum()) * 0
    for i, head in product(range(len(q)), range(q.shape[1])):
        shared = head * k.shape[1] // q.shape[1]
        keys = [j for j in range(len(k)) if sees(i, j)]
        terms = [score(q[i, head] @ k[j, shared] * scale, head, i, j).exp() for j in keys]
        for j, term in zip(keys, terms, strict=True):
            out[i, head] = out[i, head] + term / sum(terms) * v[j, shared]
    return out


def assert_same(found, expected, inputs):
    torch.testing.assert_close(found, expected)
    upstream = torch.arange(found.numel()).reshape(found.shape).double().sin()
    gradients = [torch.autograd.grad(out, inputs, upstream) for out in (found, expected)]
    torch.testing.assert_close(*gradients)


def reaches(window, causal, ahead):
    left, right = window
    is_too_far = (left >= 0 and ahead < -left) or (right >= 0 and ahead > right)
    return not is_too_far and not (causal and ahead > 0)


@quick
@given(st.integers(1, 5), st.integers(1, 5), heads, st.booleans(), windows, st.booleans())
def test_flash_attention_aligns_the_last_query_and_key(queries, keys, heads, causal, window, more):
    q, k, v = inputs = drawn((queries, heads[0], SIZE), *[(keys, heads[1], SIZE)] * 2)
    slopes = torch.linspace(0.1, 0.5, heads[0]).double()
    offset = keys - queries

    def score(value, head, i, j):
        return 2 * (value / 2).tanh() - slopes[head] * abs(j - i - offset) if more else value

    options = {"softcap": 2.0, "alibi_slopes": slopes} if more else {}
    found = flash_attention.flash_attn_func(
        q[None], k[None], v[None], 0.0, 0.7, causal, window, **options
    )
    expected = naive(q, k, v, lambda i, j: reaches(window, causal, j - i - offset), score, 0.7)
    assert_same(found[0], expected, inputs)


@quick
@given(lengths, heads, st.booleans(), windows, st.sampled_from(["flash", "packed", "torch"]))
def test_packed_sequences_see_only_themselves(lengths, heads, causal, window, kernel):
    total = sum(lengths)
    q, k, v = inputs = drawn((total, heads[0], SIZE), *[(total, heads[1], SIZE)] * 2)
    bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    owner = [number for number, length in enumerate(lengths) for _ in range(length)]
    sizes = (bounds, bounds, max(lengths), max(lengths))
    how = {"causal": causal, "window_size": window}
    if kernel == "torch":
        found = attention.varlen_attn(q, k, v, *sizes, causal, window_size=window)
    elif kernel == "packed":
        pairs = torch.stack([k, v], 1)
        found = flash_attention.flash_attn_varlen_kvpacked_func(q, pairs, *sizes, **how)
    else:
        found = flash_attention.flash_attn_varlen_func(q, k, v, *sizes, **how)
    expected = naive(q, k, v, lambda i, j: owner[i] == owner[j] and reaches(window, causal, j - i))
    assert_same(found, expected, inputs)


@quick
@given(lengths, heads, st.booleans())
def test_blocks_of_keys_add_up_to_whole_attention_as_in_a_ring(lengths, heads, is_packed):
    """Each query sees all of its sequence's first block of keys, and its past in the second."""
    lengths = lengths if is_packed else lengths[:1]
    total = sum(lengths)
    q, k, v = inputs = drawn((total, heads[0], SIZE), *[(2 * total, heads[1], SIZE)] * 2)
    owner = [number for number, length in enumerate(lengths) for _ in range(length)]
    expected = naive(q, k, v, lambda i, j: owner[i] == owner[j % total] and j - total <= i)
    dout = expected.detach().cos()
    due = torch.autograd.grad(expected, inputs, dout)

    kernels = flash_attention.flash_modules()["flash_attn.flash_attn_interface"]
    name = "_flash_attn_varlen" if is_packed else "_flash_attn"
    bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    sizes = (bounds, bounds, max(lengths), max(lengths)) if is_packed else ()
    q, k, v, dout = (
        each.detach() if is_packed else each.detach()[None] for each in (q, k, v, dout)
    )
    blocks = list(zip(k.chunk(2, -3), v.chunk(2, -3), strict=True))
    hows = [(*sizes, 0.0, SIZE**-0.5, causal, -1, -1, 0.0, None, False) for causal in (False, True)]
    parts = [kernels[f"{name}_forward"](q, *blocks[n], *hows[n]) for n in range(2)]
    sums = torch.logaddexp(parts[0][1], parts[1][1])
    out = sum(part[0] * (part[1] - sums).exp().mT[..., None] for part in parts)
    shares = [[torch.empty_like(each) for each in (q, *block)] for block in blocks]
    for block, share, how in zip(blocks, shares, hows, strict=True):
        kernels[f"{name}_backward"](dout, q, *block, out, sums, *share, *how)
    dq, dk, dv = zip(*shares, strict=True)
    found = (out, sum(dq), torch.cat(dk, -3), torch.cat(dv, -3))
    for ours, right in zip(found, (expected, *due), strict=True):
        torch.testing.assert_close(ours.view_as(right), right, atol=1e-5, rtol=1e-5)


def test_a_wrong_longest_length_or_type_of_boundary_is_not_forgiven():
    (x,) = drawn((5, 1, SIZE))
    bounds = torch.tensor([0, 5], dtype=torch.int32)
    cut = flash_attention.flash_attn_varlen_func(x, x, x, bounds, bounds, 3, 3)
    assert cut.abs().sum((1, 2)).bool().tolist() == [True] * 3 + [False] * 2
    with pytest.raises(RuntimeError, match="int32"):
        flash_attention.flash_attn_varlen_func(x, x, x, bounds.long(), bounds.long(), 5, 5)


@quick
@given(lengths, heads, st.sampled_from([2, 128]))
def test_flex_attention_follows_its_mask_and_its_score(lengths, heads, block):
    total = sum(lengths)
    q, k, v = inputs = drawn((total, heads[0], SIZE), *[(total, heads[1], SIZE)] * 2)
    owner = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))

    def sees(i, j):
        return (owner[i] == owner[j]) & (j <= i)

    def score(value, head, i, j):
        return value + (head + 1) * (j - i)

    mask = real_flex.create_block_mask(
        lambda _, __, i, j: sees(i, j), None, None, total, total, "cpu", block
    )
    found = attention.flex_attention(
        *(each.transpose(0, 1)[None] for each in inputs),
        score_mod=lambda value, _, *place: score(value, *place),
        block_mask=mask,
        enable_gqa=True,
    )
    assert_same(found[0].transpose(0, 1), naive(q, k, v, sees, score), inputs)


@quick
@given(lengths)
def test_unpadding_keeps_the_tokens_and_padding_restores_them(lengths):
    mask = torch.arange(5) < torch.tensor(lengths)[:, None]
    (states,) = drawn((len(lengths), 5, SIZE))
    kept, indices, bounds, longest, _ = flash_attention.unpad_input(states, mask.int())
    assert [end - start for start, end in pairwise(bounds.tolist())] == lengths
    assert longest == max(lengths) and torch.equal(kept, states[mask])
    restored = flash_attention.pad_input(kept, indices, len(lengths), 5)
    assert_same(restored, states * mask[..., None], [states])


@quick
@given(lengths, st.booleans())
def test_rotary_embeddings_start_again_in_each_sequence(lengths, interleaved):
    x = drawn((sum(lengths), 1, SIZE))[0].float()
    angles = torch.arange(10.0).reshape(5, 2)
    bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    found = flash_attention.apply_rotary_emb(
        x, angles.cos(), angles.sin(), interleaved, cu_seqlens=bounds
    )
    real, imaginary = ([0, 2], [1, 3]) if interleaved else ([0, 1], [2, 3])
    turns = torch.cat([angles[:length] for length in lengths])[:, None]
    turned = torch.complex(x[..., real], x[..., imaginary]) * (1j * turns).exp()
    expected = torch.cat([turned.real, turned.imag], -1)
    assert_same(found[..., real + imaginary], expected, [x])


@quick
@given(st.lists(st.sampled_from([-100, 0, 1, 2]), min_size=1, max_size=4), st.booleans())
def test_cross_entropy_gives_each_tokens_loss(labels, has_z_loss):
    logits = drawn((len(labels), 3))[0].float()
    found, _ = flash_attention.cross_entropy_loss(
        logits, torch.tensor(labels), logit_scale=2.0, lse_square_scale=0.1 * has_z_loss
    )
    sums = (2 * logits).exp().sum(-1).log()
    losses = [
        (total - 2 * row[max(label, 0)] + 0.1 * has_z_loss * total**2) * (label >= 0)
        for total, row, label in zip(sums, logits, labels, strict=True)
    ]
    assert_same(found, torch.stack(losses), [logits])


@quick
@given(st.booleans(), st.booleans(), st.sampled_from([0.0, 0.1]), st.integers(1, 4))
def test_adam_takes_torchs_steps(is_fused, decouples, decay, steps):
    start, *gradients = (each.detach().float() for each in drawn(*[(6,)] * (steps + 1)))
    expected = start.clone()
    kind = torch.optim.AdamW if decouples else torch.optim.Adam
    optimizer = kind([expected], 0.1, (0.8, 0.9), 1e-6, decay)
    weight = start.clone()
    moments = [torch.zeros(6), torch.zeros(6)]
    on_cpu = deepspeed_ops.CpuAdam()
    on_cpu.create_adam(0, 0.1, 0.8, 0.9, 1e-6, decay, decouples, False)
    for step, gradient in enumerate(gradients, 1):
        expected.grad = gradient
        optimizer.step()
        if is_fused:
            lists = [[each] for each in (gradient, weight, *moments)]
            options = (0.1, 0.8, 0.9, 1e-6, step, decouples, True, decay)
            deepspeed_ops.multi_tensor_adam(0, None, lists, *options)
        else:
            on_cpu.adam_update(
                0, step, 0.1, 0.8, 0.9, 1e-6, decay, True, weight, gradient, *moments
            )
    torch.testing.assert_close(weight, expected)
