"""`seqcheck run` under TP, SP, PP and EP: right jobs, and twins that differ by a line."""

import pytest
from verdicts import ROOT, assert_clean, finding, rules
from warm_loops import LOOPS, edited, run, use_forks

HAND = LOOPS / "parallel_by_hand.py"
TORCH = ROOT / "matrix/jobs/tp_pp.py"
LINKS = {"dp-partition", "supervision-exact", "documents-isolated", "gradient-matches"}
GRADIENT, REPLICAS, ATTENTION = "gradient-matches", "replicas-agree", "documents-isolated"
QUICK = {
    "tp=2,sp=1", "pp=2", "an input's gradient is not summed",
    "norms are not summed under SP", "a stage gets no mask", "experts are averaged",
}  # fmt: skip
"""The others are marked `long`."""


@pytest.fixture
def check(tmp_path, monkeypatch):
    use_forks(monkeypatch)

    def check(script, ranks, layout, *edits, **settings):
        words = [str(ranks), edited(script, tmp_path, *edits), "{model}", "{data}"]
        return run([*words, *layout.split()], settings={"records": 48, **settings})

    return check


def case(name, *values):
    marks = () if name in QUICK else pytest.mark.long
    return pytest.param(*values, id=name.replace(" ", "-"), marks=marks)


def right(script, ranks, layout, found, *edits, name=""):
    return case(name or layout, script, ranks, layout, edits, found)


FUNCTIONAL_HEAD = ("self.head(enter(self.norm(x)))", "enter(self.norm(x)) @ self.head.weight.T")
FUSED = """
class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight, labels):
        odds = (hidden @ weight.T).exp()
        slope = odds / summed(odds.sum(-1, keepdim=True), tp_group)
        own = F.one_hot(labels % SLICE, SLICE) * (labels // SLICE == tp_rank)[..., None]
        loss = -summed((slope.log() * own).sum(), tp_group)
        slope = (slope - own) * (labels >= 0)[..., None]
        ctx.save_for_backward(slope @ weight, slope.flatten(0, 1).T @ hidden.flatten(0, 1))
        return loss

    @staticmethod
    def backward(ctx, gradient):
        return *(gradient * each for each in ctx.saved_tensors), None


def collate("""
FUSED_HEAD = (
    "self.head(enter(self.norm(x)))", "enter(self.norm(x))", "\ndef collate(", FUSED,
    "y = cross_entropy(y, labels)", "y = Fused.apply(y, model.head.weight, labels)",
)  # fmt: skip
WHOLE_BIAS = (
    "        self.experts = E",
    "        self.out.shift = nn.Parameter(torch.zeros(WIDTH))\n        self.experts = E",
    "x = x + leave(", "x = x + self.out.shift + leave(",
    '"norm" in name or', '"norm" in name or "shift" in name or',
)  # fmt: skip
CHUNKED_HEAD = (
    "self.head(enter(self.norm(x)))",
    "torch.cat([self.head(part) for part in enter(self.norm(x)).chunk(2, 1)], 1)",
)
RIGHT = [
    right(HAND, 2, "tp=2", "tp=2"),
    right(HAND, 2, "tp=2,sp=1", "tp=2"),
    right(HAND, 2, "pp=2", "pp=2"),
    right(HAND, 3, "pp=3", "pp=3"),
    right(HAND, 2, "ep=1", "dp=2"),
    right(HAND, 4, "tp=2,sp=1,ep=1", "dp=2,tp=2"),
    right(HAND, 4, "tp=2,pp=2,sp=1", "tp=2,pp=2"),
    right(HAND, 2, "tp=2", "tp=2", *FUNCTIONAL_HEAD, name="a head that is a function"),
    right(HAND, 2, "tp=2", "tp=2", *FUSED_HEAD, name="a fused loss"),
    right(HAND, 4, "tp=2,pp=2,sp=1", "tp=2,pp=2", *FUSED_HEAD, name="a fused loss on stretches"),
    right(HAND, 2, "tp=2,sp=1", "tp=2", *WHOLE_BIAS, name="a split layer's whole bias"),
    right(HAND, 2, "tp=2", "tp=2", *CHUNKED_HEAD, name="a head that is called on chunks"),
    right(TORCH, 2, "--tp 2", "tp=2"),
    right(TORCH, 2, "--pp 2", "pp=2"),
    right(TORCH, 2, "--pp 2 --schedule GPipe", "pp=2"),
    right(TORCH, 2, "--pp 2 --schedule ZBVZeroBubble", "pp=2"),
    right(TORCH, 4, "--tp 2 --pp 2 --schedule Interleaved1F1B", "tp=2,pp=2"),
]


@pytest.mark.parametrize(("script", "ranks", "layout", "edits", "found"), RIGHT)
def test_a_right_job_is_judged_in_full(check, script, ranks, layout, edits, found):
    report = check(script, ranks, layout, *edits)
    assert_clean(report)
    assert rules(report, "passed") >= {*LINKS, REPLICAS}
    assert not rules(report, "skipped")
    assert str(report.results[0].layout) == found


def twin(name, script, ranks, layout, *edits, fails, says=""):
    return case(name, script, ranks, layout, edits, fails, says)


NOT_THE_LOSS = (GRADIENT, "not the loss's")
DRIFTS = (GRADIENT, "not synchronised")
UNEQUAL = (REPLICAS, "unequal start")
ON_LATER_STAGES = "mask if IS_FIRST else torch.ones_like(mask).tril()"
TWINS = [
    twin("an input's gradient is not summed", HAND, 2, "tp=2",
         "self.qkv(enter(self.norm(x)))", "self.qkv(self.norm(x))", fails=DRIFTS),
    twin("an output's gradient is summed too", HAND, 2, "tp=2",
         "self.out(seen.transpose(1, 2).flatten(2))",
         "enter(self.out(seen.transpose(1, 2).flatten(2)))",
         fails=NOT_THE_LOSS, says="blocks.1.out.weight"),
    twin("a layer doubles its input's gradient under SP", HAND, 2, "tp=2,sp=1",
         "self.qkv(enter(self.norm(x)))", "self.qkv(enter(2 * (y := self.norm(x)) - y.detach()))",
         fails=NOT_THE_LOSS, says="blocks.1.norm.weight"),
    twin("norms are not summed under SP", HAND, 2, "tp=2,sp=1", '"norm" in name or ', "",
         fails=DRIFTS, says="blocks.0.norm.weight"),
    twin("norms are summed without SP", HAND, 2, "tp=2", "if SP and (", "if (",
         fails=(GRADIENT, "parameters rescaled"), says="2 times"),
    twin("each slice has its own softmax", HAND, 2, "tp=2", "total(logits.exp().sum(-1))",
         "logits.exp().sum(-1)", fails=(REPLICAS, "TP softmax")),
    twin("every slice takes the label", HAND, 2, "tp=2", " * (labels // SLICE == tp_rank)", "",
         fails=(REPLICAS, "TP labels")),
    twin("TP ranks read different rows", HAND, 2, "tp=2", "[dp_rank::DP]",
         "[:: 1 - 2 * tp_rank]", fails=(REPLICAS, "TP tokens")),
    twin("norms start at random on each TP rank", HAND, 2, "tp=2", "model = Stage()",
         "model = Stage()\nmodel.norm.weight.data += torch.rand(tp_rank + 1, WIDTH)[-1]",
         fails=(REPLICAS, "TP hidden states")),
    twin("a stage gets no mask", HAND, 2, "pp=2", "model(x, mask)",
         f"model(x, {ON_LATER_STAGES})", fails=(ATTENTION, "leak")),
    twin("a middle stage sees ahead", HAND, 3, "pp=3", "model(x, mask)",
         "model(x, mask | mask.mT if stage == 1 else mask)", fails=(ATTENTION, "future")),
    twin("the last stage takes the labels in another order", HAND, 2, "pp=2",
         "train(batches, count)\n", "train(batches[:: 1 if IS_FIRST else -1], count)\n",
         fails=("shift-exactly-once", "wrong target")),
    twin("tied embeddings are not summed", HAND, 2, "pp=2", "    if PP > 1:", "    if False:",
         fails=DRIFTS, says="embedding.weight"),
    twin("tied embeddings start apart", HAND, 2, "pp=2", "manual_seed(0)", "manual_seed(stage)",
         fails=UNEQUAL, says="head.weight"),
    twin("a stage wipes its first micro-batch", HAND, 2, "pp=2", "        y.backward(gradient)",
         "        y.backward(gradient)\n"
         "        IS_FIRST and y is passes[0][1] and model.zero_grad()",
         fails=(GRADIENT, "dropped")),
    twin("a stage sends half its gradient", HAND, 2, "pp=2", "send(x.grad,", "send(x.grad / 2,",
         fails=NOT_THE_LOSS, says="(stage 0)"),
    twin("each stage clips by its own norm", HAND, 2, "pp=2", "    optimizer.step()",
         "    nn.utils.clip_grad_norm_(model.parameters(), 0.01)\n    optimizer.step()",
         fails=(GRADIENT, "clipped apart")),
    twin("a stage never steps", HAND, 3, "pp=3", "optimizer.step()",
         "stage == 1 or optimizer.step()", fails=(GRADIENT, "never applied"), says="(stage 1)"),
    twin("experts are averaged", HAND, 2, "ep=1", 'if ".expert." not in name', "if True",
         fails=UNEQUAL, says="experts.expert.weight"),
    twin("experts are not summed over their TP copies", HAND, 4, "tp=2,sp=1,ep=1",
         '"experts" in name', '"router" in name', fails=DRIFTS, says="experts.expert.weight"),
    twin("experts get their gradient twice", HAND, 2, "ep=1", "        if SP and (",
         "        else:\n            parameter.grad *= DP\n        if SP and (",
         fails=(GRADIENT, "parameters rescaled"), says="experts.expert.weight"),
    twin("the schedule divides by the micro-batches too", TORCH, 2, "--pp 2",
         "scale_grads=False", "scale_grads=True", fails=(GRADIENT, "rescaled"), says="0.25 times"),
    twin("only the last stage divides", TORCH, 2, "--pp 2", "int((labels >= 0).sum())",
         "int((labels >= 0).sum()) if rank else 1", fails=(GRADIENT, "parameters rescaled")),
    twin("a looped stage gets no boundaries", TORCH, 2, "--pp 2 --schedule Interleaved1F1B",
         "        mask = (", "        documents = documents * bool(self.embedding or self.head)\n"
         "        mask = (", fails=(ATTENTION, "leak")),
    twin("a partial sum is taken as whole", TORCH, 2, "--tp 2", '"block.out": RowwiseParallel()',
         '"block.out": RowwiseParallel(output_layouts=dist.tensor.Partial())',
         fails=(REPLICAS, "TP hidden states")),
    twin("the loss is local to each slice", TORCH, 2, "--tp 2", "    logits = DTensor",
         "    own = labels.flatten().clamp(max=logits.shape[2] - 1)\n"
         "    return F.cross_entropy(logits.flatten(0, 1), own, reduction='sum')\n"
         "    logits = DTensor", fails=(REPLICAS, "TP labels")),
    twin("the optimizer is made before the layers are split", TORCH, 2, "--tp 2",
         "AdamW(model.parameters()", "AdamW(stale", "model = nn.ModuleList(parallelized(ModelStage("
         "number, count)) for number in numbers)", "model = nn.ModuleList([ModelStage(0, 1)])\n"
         "stale = list(model.parameters())\nparallelized(model[0])", "optimizer.zero_grad()",
         "model.zero_grad()", fails=(GRADIENT, "never moves"), says="block.qkv.weight"),
]  # fmt: skip


@pytest.mark.parametrize(("script", "ranks", "layout", "edits", "fault", "words"), TWINS)
def test_a_wrong_twin_fails(check, script, ranks, layout, edits, fault, words):
    report = check(script, ranks, layout, *edits)
    messages = {(result.rule, result.cause): result.message for result in report.failures}
    assert fault in messages
    assert words in messages[fault]


@pytest.mark.long
def test_a_wrong_gradient_is_named_with_its_factor_and_no_other(check):
    edit = ("self.router(x).softmax", "(3 * (z := self.router(x.detach())) - 2 * z.detach() ")
    edit = (edit[0], edit[1] + "+ F.linear(x - x.detach(), self.router.weight.detach())).softmax")
    message = finding(check(HAND, 2, "ep=1", *edit), GRADIENT).message
    assert "for blocks.1.experts.router.weight, blocks.0.experts.router.weight on" in message
    assert "is 3 times" in message
