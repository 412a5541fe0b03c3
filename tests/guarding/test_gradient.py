"""The guard in loops that compute their own loss, and so give the model no labels."""

import copy
import io
import warnings

import pytest
import torch
import torch.nn.functional as F
from verdicts import rules

import seqcheck
from seqcheck.guarding.findings import ON_TARGETS
from seqcheck.tiny.models import CLASSIFIER, tiny_model

EOS = 1
IDS = torch.tensor([[20, 21, 22, 23, 24, 25, 26, EOS], [30, 31, 32, EOS, EOS, EOS, EOS, EOS]])
MASK = torch.tensor([[1] * 8, [1] * 4 + [0] * 4])
NEXT = IDS.masked_fill(MASK == 0, -100).roll(-1, 1).index_fill(1, torch.tensor(7), -100)
PACKED = {"input_ids": IDS[:1], "position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3]])}


def loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def on_logits(model, targets, **inputs):
    loss(model(**inputs).logits, targets).backward()


def on_the_trunk(model, targets, **inputs):
    """A fused loss takes the head's weight, and calls neither it nor the model."""
    loss(model.model(**inputs)[0] @ model.lm_head.weight.T, targets).backward()


def in_chunks(model, targets, input_ids, **inputs):
    hidden = model.model(inputs_embeds=model.model.embed_tokens(input_ids), **inputs)[0]
    detached = hidden.detach().requires_grad_()
    for part, wanted in zip(detached.split(3, 1), targets.split(3, 1), strict=True):
        F.cross_entropy(model.lm_head(part).mT, wanted, reduction="sum").backward()
    hidden.backward(detached.grad)


def beside_labels(model, targets, **inputs):
    labels = inputs["input_ids"].masked_fill(MASK[: len(targets)] == 0, -100)
    labels[:, ::4] = -100
    loss(model(**inputs, labels=labels).logits, targets).backward()


def guarded(loop, targets, model=None, calls=3, **inputs):
    model = tiny_model() if model is None else model
    inputs = inputs or {"input_ids": IDS, "attention_mask": MASK}
    guard = seqcheck.guard(model, first=2, pad_token_id=0)
    with warnings.catch_warnings(record=True) as caught, guard:
        warnings.simplefilter("always")
        for _ in range(calls):
            loop(model, targets, **inputs, use_cache=False)
    return guard.report, [str(w.message) for w in caught if "seqcheck" in str(w.message)]


STYLES = pytest.mark.parametrize("loop", [on_logits, on_the_trunk, in_chunks, beside_labels])


@STYLES
def test_right_targets_pass_and_leave_the_gradient_alone(loop):
    plain, model = tiny_model(), tiny_model()
    report, alarms = guarded(loop, NEXT, model)
    assert alarms == [] and {result.status for result in report.results} == {"passed"}
    assert rules(report, "passed") >= {"shift-exactly-once", "padding-unsupervised"}
    for _ in range(3):
        loop(plain, NEXT, input_ids=IDS, attention_mask=MASK, use_cache=False)
    pairs = zip(plain.parameters(), model.parameters(), strict=True)
    assert all(torch.equal(one.grad, other.grad) for one, other in pairs)


@STYLES
@pytest.mark.parametrize(
    ("targets", "inputs", "rule"),
    [
        (IDS.masked_fill(MASK == 0, -100), {}, "shift-exactly-once"),
        (F.pad(NEXT[:, 1:], (0, 1), value=-100), {}, "shift-exactly-once"),
        (F.pad(IDS[:, 1:], (0, 1), value=-100), {}, "padding-unsupervised"),
        (NEXT.masked_fill(NEXT == EOS, -100), {}, "one-terminator"),
        (NEXT[:1], PACKED, "no-cross-document-target"),
    ],
    ids=["not shifted", "shifted twice", "trains padding", "masks the end token", "crosses"],
)
def test_wrong_targets_are_read_from_the_gradient(loop, targets, inputs, rule):
    report, alarms = guarded(loop, targets, **inputs)
    assert {result.rule for result in report.results if result.is_finding} == {rule}
    assert len(alarms) == 1 and "forward call 1" in alarms[0]


def test_the_message_tells_a_second_shift():
    twice = F.pad(NEXT[:, 1:], (0, 1), value=-100)
    assert "Targets are shifted twice" in guarded(on_logits, twice)[1][0]


def test_left_padding_that_predicts_the_first_token_is_found():
    ids, mask = torch.arange(20, 44).view(2, 12), torch.ones(2, 12, dtype=torch.long)
    mask[1, :2] = 0
    targets = F.pad(ids.masked_fill(mask == 0, -100)[:, 1:], (0, 1), value=-100)
    report, _ = guarded(on_logits, targets, input_ids=ids, attention_mask=mask)
    assert rules(report, "failed") == {"padding-unsupervised"}


class Own(torch.nn.Module):
    """Its arguments have names of its own, and its first axis is the sequence."""

    def __init__(self):
        super().__init__()
        self.words, self.layer = torch.nn.Embedding(64, 16), torch.nn.GRU(16, 16)
        self.norm, self.head = torch.nn.LayerNorm(16), torch.nn.Linear(16, 64)

    def forward(self, idx, targets):
        return loss(self.head(self.norm(self.layer(self.words(idx))[0])), targets)


@pytest.mark.parametrize(("ahead", "says"), [(1, None), (0, "not shifted")])
def test_a_model_of_ones_own_with_backward_passes_in_another_order(ahead, says, recwarn):
    torch.manual_seed(0)
    model, text = Own(), torch.arange(8, 56).view(4, 12).T
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with seqcheck.guard(model) as guard:
        for _ in range(2):
            for each in [model(text[:10], text[ahead : ahead + 10]) for _ in range(2)][::-1]:
                each.backward()
            optimizer.step()
    (result,) = (result for result in guard.report.results if result.status != "inconclusive")
    assert (result.rule, result.cases) == ("shift-exactly-once", 4)
    assert says in result.message if says else result.status == "passed"


def test_it_can_raise_from_the_backward_pass_and_minds_only_its_own_model():
    model, other = tiny_model(), tiny_model()
    with seqcheck.guard(model, on_failure="raise", pad_token_id=0):
        model.model(IDS)
        on_logits(other, IDS, input_ids=IDS)
        on_logits(copy.deepcopy(model), IDS, input_ids=IDS)
        torch.save(model, io.BytesIO())
        with pytest.raises(AssertionError, match="shift-exactly-once"):
            on_logits(model, IDS, input_ids=IDS)


def test_it_leaves_nothing_in_torch_between_checked_calls():
    backward, model = torch.autograd.backward, tiny_model()
    with seqcheck.guard(model):
        on_the_trunk(model, NEXT, input_ids=IDS, attention_mask=MASK)
        assert torch.autograd.backward is backward
        assert not torch.nn.modules.module._has_any_global_hook()


def unknown_loss(model, _, **inputs):
    model(**inputs).logits.square().mean().backward()


def no_backward(model, _, **inputs):
    model(**inputs)


@pytest.mark.parametrize(
    ("loop", "compiled", "why"),
    [
        (unknown_loss, False, "not that of a cross-entropy"),
        (no_backward, False, "no gradient has reached"),
        (on_logits, True, "compiled model"),
    ],
)
def test_it_says_so_when_it_has_checked_no_target(loop, compiled, why):
    model = tiny_model()
    model = torch.compile(model, backend="eager", fullgraph=True) if compiled else model
    report, (alarm,) = guarded(loop, NEXT, model, calls=5)
    assert why in alarm and rules(report, "inconclusive") == set(ON_TARGETS)
    assert all(rule in alarm for rule in ON_TARGETS)


@pytest.mark.parametrize("part", ["model", "layer"])
def test_a_model_that_is_compiled_later_trains_as_it_would_have(part):
    def gradient(with_guard):
        torch.compiler.reset()
        model = tiny_model()
        guard = with_guard and seqcheck.guard(model, first=2)
        if part == "layer":
            model.model.layers[0].compile(backend="eager", fullgraph=True)
        called = torch.compile(model, backend="eager") if part == "model" else model
        for _ in range(4):
            labels = IDS.masked_fill(MASK == 0, -100)
            called(IDS, MASK, labels=labels, use_cache=False).loss.backward()
        return model.lm_head.weight.grad, guard

    (plain, _), (same, guard) = gradient(False), gradient(True)
    assert torch.equal(plain, same) and guard.report.exit_code == 0
    assert {(result.status, result.cases) for result in guard.report.results} == {("passed", 2)}


def test_a_reward_model_has_no_targets_to_warn_of():
    model = tiny_model(head=CLASSIFIER)
    model.config.pad_token_id = EOS
    assert guarded(unknown_loss, None, model, calls=5)[1] == []
