"""`seqcheck run` on the last links: the optimizer's gradient, the update, and the reruns."""

import sys

import pytest
from verdicts import ROOT, assert_clean, finding, rules
from warm_loops import edited, run, use_forks

GRADIENT, ATTENTION, REPLICAS = "gradient-matches", "documents-isolated", "replicas-agree"
QUICK = {
    "master weights", "clipped by hand", "a trial pass", "a soft-cap in the loss",
    "a doubled backward pass", "a stale optimizer", "padding counted, and clipped by hand",
    "sees only itself", "a step by hand with the wrong sign", "a parameter is listed twice",
}  # fmt: skip
"""The others are marked `long`."""


@pytest.fixture
def check(tmp_path, monkeypatch):
    use_forks(monkeypatch)

    def check(*edits, ranks=1, loop="small_lm", **options):
        return run([str(ranks), edited(loop, tmp_path, *edits), "{model}", "{data}"], **options)

    return check


def case(name, *values):
    marks = () if name in QUICK else pytest.mark.long
    return pytest.param(*values, id=name.replace(" ", "-"), marks=marks)


def before_training(code):
    return ("for start in", f"{code}\nfor start in")


def before_step(code):
    return ("    optimizer.step()", f"    {code}\n    optimizer.step()")


MASTERS = """masters = [p.detach().float().clone() for p in model.parameters()]
optimizer = torch.optim.AdamW(masters, lr=1e-3)"""
TO_MASTERS = "for p, m in zip(model.parameters(), masters): m.grad = p.grad.float()"
FROM_MASTERS = "for p, m in zip(model.parameters(), masters): p.data.copy_(m)\n    model.zero_grad"
FLAT = """flat = nn.utils.parameters_to_vector(model.parameters()).detach()
optimizer = torch.optim.AdamW([flat], lr=1e-3)"""
TO_FLAT = "flat.grad = torch.cat([p.grad.flatten() for p in model.parameters()])"
FROM_FLAT = "nn.utils.vector_to_parameters(flat.clone(), model.parameters())\n    model.zero_grad"
IN_BACKWARD = """for p in model.parameters():
    own = torch.optim.AdamW([p], lr=1e-3)
    p.register_post_accumulate_grad_hook(lambda _, own=own: own.step() or own.zero_grad())"""
CLIPS = """gradients = [p.grad for p in model.parameters()]
    torch._foreach_mul_(gradients, min(1, 0.123 / nn.utils.get_total_norm(gradients).item()))"""
TRIAL = "model(torch.randint(16, 99, (2, 9))).logsumexp(-1).sum().backward()\nmodel.zero_grad()"
ATTACHED = """class Attach(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, loss: x.clone())
    backward = staticmethod(lambda ctx, gradient: (gradient, torch.tensor(0.3)))


class Model("""
ENGINE = """torch.autograd.Variable._execution_engine.run_backward(
        (loss,), (torch.ones(()),), False, False, (), True, True)"""
FURTHER = """hidden = model.trunk(ids)
    loss = F.cross_entropy(model.head(hidden).mT, labels)
    further = model.head(hidden[:, :-1] + model.embedding(ids[:, 1:]))
    loss = loss + 0.3 * F.cross_entropy(further.mT, labels[:, 1:])"""
REPLICATED = """def replica(module):
    copy = module._replicate_for_data_parallel()
    vars(copy).update({k: p if p is None else p.view_as(p) for k, p in module._parameters.items()})
    copy._modules = {name: replica(child) for name, child in module._modules.items()}
    return copy
class Parallel(nn.Sequential):
    def forward(self, ids):
        from concurrent.futures import ThreadPoolExecutor as Pool
        return torch.cat(list(Pool(2).map(lambda part: replica(model)(part), ids.chunk(2))))"""
LOSS = "loss = F.cross_entropy(model(ids).mT, labels)"
SORTED = """order = (labels < 0).flatten().int().argsort(stable=True)
    logits = model.head(model.trunk(ids).flatten(0, 1)[order])
    loss = F.cross_entropy(logits, labels.flatten()[order])"""
FUSED = ("model(ids).mT", "(model.trunk(ids) @ model.head.weight.T).mT")
WINDOW = ("column > column[:, None]", "(column > column[:, None]) | (column < column[:, None] - 1)")
BF16 = ("model = Model()", "model = Model().bfloat16()", ".mT,", ".mT.float(),")
BY_HAND = "for p in model.parameters(): p.data -= 0.1 * p.grad"
RATE = "optimizer.param_groups[0]['lr'] = "
OF_THE_HEAD = "other = torch.optim.AdamW(model.head.parameters(), lr=1e-3)"
RIGHT = {
    "plain": (),
    "bf16": BF16,
    "master weights": (
        *BF16, *before_training(MASTERS), *before_step(TO_MASTERS), "model.zero_grad", FROM_MASTERS
    ),
    "one flat tensor": (
        *before_training(FLAT), *before_step(TO_FLAT), "model.zero_grad", FROM_FLAT
    ),
    "steps inside the backward pass": (*before_training(IN_BACKWARD), "optimizer.step()", ""),
    "clipped by hand": before_step(CLIPS),
    "clipped by value": before_step("nn.utils.clip_grad_value_(model.parameters(), 1e-3)"),
    "a trial pass": before_training(TRIAL),
    "a warm-up from 0": before_step("optimizer.param_groups[0]['lr'] = start * 1e-5"),
    "a decay to 0 in the last step": before_step(RATE + "(48 - start) * 1e-5"),
    "two optimizers": (*before_training(OF_THE_HEAD), *before_step("other.step()"),
                       "AdamW(model.parameters()", "AdamW([*model.parameters()][:-1]"),
    "an optimizer with no state": ("AdamW(", "SGD("),
    "an auxiliary loss": (LOSS, LOSS + " + 0.3 * model.layers[0].up.weight.square().sum()"),
    "an auxiliary loss attached inside": (
        "class Model(", ATTACHED, "= layer(x)", "= Attach.apply(y := layer(x), y.square().mean())"
    ),
    "multi-token prediction": (LOSS, FURTHER),
    "the engine called directly": ("loss.backward()", ENGINE),
    "a soft-cap in the model": ("(self.trunk(ids))", "(self.trunk(ids)).tanh() * 2"),
    "a soft-cap in the loss": ("model(ids).mT", "3 * (model(ids).mT / 3).tanh()"),
    "a temperature and a soft-cap": ("model(ids).mT", "4 * (model(ids).mT / 2.5).tanh()"),
    "a frozen heap": (*before_training("import gc\ngc.freeze()"), *FUSED),
    "replicas in threads": (*before_training(REPLICATED), "model(ids)", "Parallel(model)(ids)"),
    "only the head trains": ("model = Model()", "model = Model().requires_grad_(False)\n"
                             "model.head.requires_grad_()"),
    "no seed": ("torch.manual_seed(0)", "import random", *before_training("random.shuffle(rows)")),
    "labelled positions sorted to the front": (LOSS, SORTED),
    "int32 ids": ("model(ids)", "model(ids.int())"),
}  # fmt: skip


@pytest.mark.parametrize("edits", [case(name, edits) for name, edits in RIGHT.items()])
def test_a_right_job_is_judged_in_full(check, edits):
    report = check(*edits)
    assert not [result for result in report.results if result.is_finding]
    assert_clean(report)
    assert rules(report, "passed") >= {GRADIENT, ATTENTION, "supervision-exact", "dp-partition"}
    assert not rules(report, "skipped")


def twin(name, *edits, fails, says="", ranks=1):
    return case(name, edits, ranks, fails, says)


NEVER_MOVES, NOT_THE_LOSS = (GRADIENT, "never moves"), (GRADIENT, "not the loss's")
TWICE = (GRADIENT, "applied twice")
DOUBLED = ("x = layer(x)", "x = layer(2 * x - x.detach() if layer is self.layers[1] else x)")
TWINS = [
    twin("a doubled backward pass", *DOUBLED, fails=NOT_THE_LOSS, says="is 2 times"),
    twin("a doubled backward pass in bf16", *DOUBLED, *BF16, fails=NOT_THE_LOSS),
    twin("a tenth too much in bf16", *BF16, "return self.norm(x)",
         "x.register_hook(lambda gradient: 1.1 * gradient)\n        return self.norm(x)",
         fails=NOT_THE_LOSS),
    twin("one matrix with half too much in bf16", *BF16, *before_training(
         "model.layers[1].up.weight.register_hook(lambda gradient: 1.5 * gradient)"),
         fails=NOT_THE_LOSS),
    twin("a doubled backward pass, clipped by hand", *DOUBLED, *before_step(CLIPS),
         fails=NOT_THE_LOSS),
    twin("a doubled backward pass into one flat tensor", *DOUBLED, *RIGHT["one flat tensor"],
         fails=NOT_THE_LOSS, says="layers.0.down.weight"),
    twin("one bias gets a tenth more", *before_training(
         "model.layers[1].up.bias.register_hook(lambda gradient: 1.1 * gradient)"),
         fails=NOT_THE_LOSS, says="for layers.1.up.bias is not that of the loss. It is 1.1 times"),
    twin("a detached layer", "x = layer(x)", "x = layer(x.detach())",
         fails=(GRADIENT, "no gradient"), says="embedding.weight"),
    twin("every gradient is zero", *before_training("for p in model.parameters(): "
         "p.register_hook(torch.zeros_like)"), fails=(GRADIENT, "no gradient")),
    twin("a stale optimizer", *before_training("import copy\nmodel = copy.deepcopy(model)"),
         fails=NEVER_MOVES, says="No optimizer"),
    twin("a rate of 0", "lr=1e-3", "lr=0", fails=NEVER_MOVES, says="rate is 0"),
    twin("a step by hand with the wrong sign", "optimizer.step()", BY_HAND.replace("-=", "+="),
         fails=(GRADIENT, "uphill"), says="100% of the sampled weights"),
    twin("an optimizer that maximises", "lr=1e-3", "lr=1e-3, maximize=True",
         fails=(GRADIENT, "uphill")),
    twin("a flat tensor climbs", *RIGHT["one flat tensor"], "[flat],", "[flat], maximize=True,",
         fails=(GRADIENT, "uphill")),
    twin("a decay past 0", *before_step(RATE + "(28 - start) * 1e-5"),
         fails=(GRADIENT, "uphill"), says="In step 5, a learning rate is negative"),
    twin("a schedule for half the steps", *before_step(RATE + "max(24 - start, 0) * 1e-5"),
         fails=(GRADIENT, "schedule spent"), says="in step 4, and 4 of 7 steps"),
    twin("a new optimizer in every step",
         *before_step("optimizer = torch.optim.AdamW(model.parameters())"),
         fails=(GRADIENT, "state lost"), says="In 6 of 7 steps"),
    twin("a parameter is listed twice", "AdamW(model.parameters()",
         "AdamW([*model.parameters(), model.head.weight]", fails=TWICE, says="to head.weight."),
    twin("two optimizers share a parameter", *before_training(OF_THE_HEAD),
         *before_step("other.step()"), fails=TWICE, says="to head.weight."),
    twin("every step is taken twice", *before_step("optimizer.step()"), fails=TWICE, ranks=2),
    twin("one layer is forgotten", "AdamW(model.parameters()", "AdamW([*model.parameters()][:-1]",
         fails=NEVER_MOVES, says="never move: head.weight."),
    twin("masters are never copied back", *BF16, *before_training(MASTERS),
         *before_step(TO_MASTERS), fails=NOT_THE_LOSS),
    twin("padding counted, and clipped by hand", "labels)", "labels, reduction='none').mean()",
         *before_step(CLIPS), fails=(GRADIENT, "rescaled")),
    twin("sees only itself", "column > column[:, None]", "column != column[:, None]",
         fails=(ATTENTION, "blind")),
    twin("an undeclared window", *WINDOW, fails=(ATTENTION, "blind"), says="attention_window"),
    twin("a seed for each rank", "manual_seed(0)", "manual_seed(rank)", ranks=2,
         fails=(REPLICAS, "unequal start")),
    twin("a rate for each rank", "lr=1e-3", "lr=1e-3 * (rank + 1)", ranks=2,
         fails=(REPLICAS, "drift"), says="after step 1"),
    twin("the head is not synchronised", "if world > 1:\n            dist.all_reduce(p",
         "if parameter is not model.head.weight:\n            dist.all_reduce(p", ranks=2,
         fails=(GRADIENT, "not synchronised"), says="to head.weight,"),
]  # fmt: skip


@pytest.mark.parametrize(("edits", "ranks", "fault", "words"), TWINS)
def test_a_wrong_twin_fails(check, edits, ranks, fault, words):
    report = check(*edits, ranks=ranks)
    messages = {(result.rule, result.cause): result.message for result in report.failures}
    assert words in messages[fault]


@pytest.mark.long
@pytest.mark.parametrize(
    ("edits", "causes"),
    [
        (("optimizer.step()", BY_HAND), []),
        (before_step("start == 24 and optimizer.state.clear()"), ["state lost"]),
        (("model.zero_grad()", "model.zero_grad(False)\noptimizer.step()"), []),
    ],
)
def test_a_step_by_hand_or_one_odd_step_is_no_failure(check, edits, causes):
    report = check(*edits)
    assert [result.cause for result in report.results if result.is_finding] == causes
    assert not report.failures


GATHERS = """def gathered(x):
    return torch.stack(torch.distributed.nn.all_gather(x.contiguous()), 2).flatten(1, 2)


class Layer("""
STRIPED = (
    "class Layer(", GATHERS, "import torch\n", "import torch\nimport torch.distributed.nn\n",
    "arange(x.shape[1])", "arange(world * x.shape[1])",
    "column[:, None]", "column[rank::world, None]",
    "*self.up(x).chunk(3, -1)",
    "self.up(x)[..., :32], *gathered(self.up(x))[..., 32:].chunk(2, -1)",
    "in step[rank::world]], True, 0)", "in step], True, 0)\n"
    "    ids = F.pad(ids, (0, 18 - ids.shape[1]))[:, rank::world]",
    "in step[rank::world]], True, -100)", "in step], True, -100)\n"
    "    labels = F.pad(labels, (0, 18 - labels.shape[1]), value=-100)[:, rank::world]",
)  # fmt: skip


@pytest.mark.long
def test_striped_shards_are_joined(check):
    report = check(*STRIPED, ranks=2)
    assert_clean(report)
    assert str(report.results[0].layout) == "cp=2"
    assert rules(report, "passed") >= {GRADIENT, ATTENTION, "supervision-exact", "dp-partition"}


OWN_ROWS = """rows = torch.randint(4, 99, (24, 17))
rows[:, ::4] = 2
{turns}
rows = [(row[:-1], row[1:]) for row in rows]"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("turns", "causes"), [("", ["unmarked documents"]), ("rows[:, 1::4] = 3", [])]
)
def test_documents_that_only_a_token_marks_are_told_from_a_chats_turns(check, turns, causes):
    report = check(*before_training(OWN_ROWS.format(turns=turns)))
    assert [result.cause for result in report.results if result.is_finding] == causes
    assert not report.failures


@pytest.mark.long
def test_a_declared_window_passes(check):
    assert_clean(check(*WINDOW, settings={"attention_window": 2}))


@pytest.mark.long
@pytest.mark.parametrize(
    ("dtype", "rate", "causes"),
    [("bfloat16", 2e-5, ["rounded away"]), ("bfloat16", 1e-3, []), ("float32", 2e-5, [])],
)
def test_steps_that_half_precision_rounds_away_warn(check, dtype, rate, causes):
    report = check("Model()\n", f"Model().to(torch.{dtype})\n", "lr=1e-3", f"lr={rate}")
    assert [result.cause for result in report.results if result.is_finding] == causes
    assert not report.failures


@pytest.mark.long
@pytest.mark.parametrize(("trains", "causes"), [(True, ["thawed"]), (False, [])])
def test_a_frozen_weight_that_is_made_anew_must_stay_frozen(check, trains, causes):
    again = f"model.head.weight = nn.Parameter(model.head.weight.data, requires_grad={trains})"
    report = check("optimizer = ", f"model.head.requires_grad_(False)\n{again}\noptimizer = ")
    assert [result.cause for result in report.results if result.is_finding] == causes


@pytest.mark.long
@pytest.mark.parametrize(("system", "causes"), [(None, ["missing value"]), ("Help.", [])])
def test_a_missing_value_in_a_template_warns(check, system, causes):
    report = check('encode(record["prompt"])', f'encode("System: {system} " + record["prompt"])')
    assert [result.cause for result in report.results if result.is_finding] == causes


@pytest.mark.long
def test_a_model_may_return_its_logits_as_a_list_of_chunks(check):
    chunks = ("self.head(self.trunk(ids))", "[*map(self.head, self.trunk(ids).chunk(2, 1))]")
    joined = ("model(ids).mT", "torch.cat(model(ids), 1).mT")
    sharded = (
        "optimizer = ",
        "from torch.distributed.fsdp import fully_shard\nfully_shard(model)\noptimizer = ",
    )
    summed = ("dist.all_reduce(parameter.grad)", "parameter.grad *= world")
    assert_clean(check(*chunks, *joined, *sharded, *summed, ranks=2))


TOWER = """
class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.places = nn.Linear(4, 32), nn.Embedding(64, 32)

    def forward(self):
        return self.patches(torch.ones(2, 4)) + self.places(torch.tensor([40, 9]))


class Model("""


@pytest.mark.long
def test_a_table_in_another_tower_is_not_taken_for_the_tokens(check):
    built = ("        self.norm = ", "        self.tower = Tower()\n        self.norm = ")
    called = ("self.embedding(ids)", "self.embedding(ids) + self.tower().mean(0)")
    assert_clean(check("\nclass Model(", TOWER, *built, *called))


@pytest.mark.long
def test_a_gradient_that_is_combined_unseen_and_scaled_is_not_judged(check):
    summed = ("    loss.backward()", "    (loss * 50).backward()")
    scaled = ("dist.all_reduce(parameter.grad)", "parameter.grad /= 50")
    averaged = "    for p in model.parameters():\n        dist.all_reduce(p.data.div_(2))\n"
    stepped = ("    model.zero_grad()", f"{averaged}    model.zero_grad()")
    report = check(*summed, *scaled, *stepped, ranks=2)
    assert (report.verdict, rules(report, "failed")) == ("INCOMPLETE", set())


@pytest.mark.long
def test_training_in_eval_mode_warns_if_there_is_dropout(check):
    assert not [
        r for r in check("model = Model()", "model = Model().eval()").results if r.is_finding
    ]
    report = check("model = GPT()", "model = GPT().eval()", loop="own_gpt")
    assert [(r.status, r.cause) for r in report.results if r.is_finding] == [
        ("warned", "eval mode")
    ]


@pytest.mark.long
@pytest.mark.parametrize("head", [(), FUSED], ids=["called", "fused"])
def test_a_model_that_has_learnt_its_data_is_still_read(check, head):
    again = ("in range(0, len(rows), 8)", "in [0] * 400", "lr=1e-3", "lr=1e-2")
    report = check(*head, *again, settings={"records": 8})
    assert_clean(report)
    assert rules(report, "passed") >= {GRADIENT, "supervision-exact"}


def test_a_job_that_is_run_once_says_so_and_has_its_attention_judged(check):
    report = check("column > column[:, None]", "column < 0", reruns=False)
    assert finding(report, ATTENTION).cause == "future"
    (part,) = (result for result in report.results if result.status == "skipped")
    assert "--reruns" in part.message


@pytest.mark.long
def test_a_job_that_cannot_be_repeated_is_not_blamed(check):
    report = check(
        "rows[start : start + 8]", "sorted(rows[start:][:8], key=lambda _: os.urandom(4))"
    )
    assert not report.failures
    (gap,) = (result for result in report.results if result.link == "gradient")
    assert (report.exit_code, "fixed seeds" in gap.message) == (2, True)


@pytest.mark.long
def test_weights_that_a_rerun_cannot_put_back_cause_no_finding(check):
    edits = ("AdamW(model.parameters()", "AdamW([*model.parameters()][1:]")
    edits += before_step("model.embedding.weight.data -= model.embedding.weight.grad.sign()")
    report = check(*edits)
    assert not report.failures
    assert ATTENTION in rules(report, "passed")
    assert [result.link for result in report.results if result.status == "error"] == ["gradient"]


@pytest.mark.long
def test_reruns_write_nothing_that_is_kept(tmp_path, cli):
    """A command with `--allow-write` is started again, in a sandbox that keeps nothing."""
    log = tmp_path / "log"
    writes = before_step(f"open({str(log)!r}, 'a').write('step ')")
    script = edited("small_lm", tmp_path, *writes, "torch.manual_seed(0)", "")
    words = ("--set", "records=16", "--", sys.executable, script, "{model}", "{data}")
    done = cli("run", "--allow-write", log, "--require", GRADIENT, "--strict", *words)
    assert done.exit_code == 0, done.output
    assert "SKIPPED" not in done.output
    assert log.read_text() == "step step "


@pytest.mark.long
def test_a_rank_that_was_not_seen_is_not_blamed(check):
    hides = """import atexit, glob
folder = json.loads(os.environ["SEQCHECK_OBSERVER"])["folder"]
own = glob.glob(f"{folder}/*-{os.getpid()}.jsonl")
rank and (os.remove(own[0]), os.symlink(os.devnull, own[0]))"""
    report = check(*before_training(hides), ranks=2)
    assert not report.failures
    (records,) = (result for result in report.results if result.link == "records")
    assert "Rank 1 was not seen" in records.message


@pytest.mark.long
def test_a_lock_that_a_rerun_is_killed_with_is_free_in_the_next(check):
    lock = (
        "model = Model()",
        "import multiprocessing\nlock = multiprocessing.Lock()\nmodel = Model()",
    )
    assert_clean(check(*lock, *before_training("assert lock.acquire(timeout=1)")))


IN_TF32 = """def rounded(x):
    return x + ((x.detach().view(torch.int32) + 4096 & -8192).view(torch.float32) - x.detach())
nn.Linear.forward = lambda layer, x: F.linear(rounded(x), rounded(layer.weight), layer.bias)"""
TRACES = """from torch.fx.experimental.proxy_tensor import make_fx
slope = lambda x: torch.autograd.grad(x.sin(), x, torch.ones(()))
trace = lambda *_: make_fx(slope, tracing_mode="fake")(torch.ones((), requires_grad=True)) and None
model.norm.register_forward_hook(trace)"""
ADAPTED = """model.requires_grad_(False)
for layer in [each for each in model.layers.modules() if isinstance(each, nn.Linear)]:
    layer.a, layer.b = nn.Linear(32, 8, False), nn.Linear(8, layer.out_features, False)
    nn.init.zeros_(layer.b.weight)
    layer.register_forward_hook(lambda own, given, made: made + own.b(own.a(given[0])))
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)
model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)"""


@pytest.mark.long
@pytest.mark.parametrize("code", [IN_TF32, TRACES, ADAPTED], ids=["tf32", "traces", "adapted"])
def test_what_a_gpu_does_beneath_a_right_job(check, code):
    assert_clean(check(*before_training(code)))


@pytest.mark.long
def test_new_adapters_in_bf16_are_not_blamed_for_rounding(check):
    adapted = ADAPTED.replace("model.layers", "model.model").replace("(32,", "(64,")
    adapted = f"from torch import nn\n{adapted}\nbatches ="
    report = check("batches =", adapted, "batch_size=8", "batch_size=2", loop="labels_in_model")
    assert_clean(report)


@pytest.mark.long
@pytest.mark.parametrize("seed", [0, 4])
def test_one_step_that_rounds_badly_in_bf16_is_no_wrong_gradient(check, seed):
    in_bf16 = (".train()", ".bfloat16().train()", "1e-4", "1e-3")
    short_steps = ("len(rows), 16", "len(rows), 4", "start + 16", "start + 4")
    loop = ROOT / "examples/run/loop.py"
    assert_clean(check(*in_bf16, *short_steps, loop=loop, seed=seed, settings={"records": 32}))
