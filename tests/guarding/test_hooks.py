"""A guarded job does all that it does alone. Only torch is needed, so its oldest release is too."""

import copy
import io
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from verdicts import rules

import seqcheck
from seqcheck.guarding import guard as guard_module
from seqcheck.guarding.findings import ON_TARGETS, batch_rules

IDS = torch.arange(8, 32).view(2, 12)
MASK = torch.ones_like(IDS)


class Layer(torch.nn.Linear):
    def forward(self, hidden):
        return F.linear(hidden, self.weight, self.bias).tanh()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words = torch.nn.Embedding(64, 16, padding_idx=0)
        self.layer = Layer(16, 16)
        self.head = torch.nn.Linear(16, 64)

    def forward(self, input_ids, attention_mask):
        return self.head(self.layer(self.words(input_ids)) * attention_mask[..., None])


def loss_of(model):
    return F.cross_entropy(model(IDS, MASK)[:, :-1].mT, IDS[:, 1:])


def train(model, loss=loss_of, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()


def alarms(caught):
    return [str(w.message) for w in caught if str(w.message).startswith("seqcheck")]


def whole(model, **options):
    train(torch.compile(model, **options))


def in_place(model, **options):
    model.compile(**options)
    train(model)


def forward(model, **options):
    model.forward = torch.compile(model.forward, **options)
    train(model)


def one_layer(model, **options):
    model.layer.compile(**options)
    train(model)


def with_the_loss(model, **options):
    train(model, torch.compile(loss_of, **options))


def after_eager_steps(model, **options):
    train(model)
    train(model, torch.compile(loss_of, **options))


def inside_another_module(model, **options):
    class Outer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = model

        def forward(self):
            return loss_of(self.inner)

    train(torch.compile(Outer(), **options), lambda outer: outer())


def checkpointed(model, **options):
    loss = torch.compile(lambda model: checkpoint(loss_of, model, use_reentrant=False), **options)
    train(model, loss)


def one_layer_from_outside(model, **options):
    """The guard's hooks come and go on this layer, and torch compiles anew only so often."""
    layer = torch.compile(lambda hidden: model.layer(hidden), **options)

    def loss(model):
        return F.cross_entropy(model.head(layer(model.words(IDS)))[:, :-1].mT, IDS[:, 1:])

    train(model, loss, steps=12)


@pytest.mark.parametrize(
    "job",
    [
        whole, in_place, forward, one_layer, with_the_loss, after_eager_steps,
        inside_another_module, checkpointed, one_layer_from_outside,
    ],
)  # fmt: skip
def test_a_full_graph_compiles_and_trains_as_it_does_alone(job, recwarn):
    def run(model):
        graphs = []

        def backend(graph, _):
            graphs.append([node.op for node in graph.graph.nodes])
            return graph.forward

        torch.compiler.reset()
        job(model, backend=backend, fullgraph=True)
        return graphs

    plain, model = Model(), Model()
    graphs = run(plain)
    with seqcheck.guard(model) as guard:
        assert {tuple(each) for each in run(model)} == {tuple(each) for each in graphs}
    assert all(map(torch.equal, plain.parameters(), model.parameters()))
    assert not rules(guard.report, "failed") | rules(guard.report, "error")
    # A rule is either applied or warned of.
    applied = "shift-exactly-once" in rules(guard.report, "passed")
    assert applied or "shift-exactly-once" in "".join(alarms(recwarn))


def saved(model):
    torch.save(model, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("save", [saved, pickle.dumps, lambda model: saved(copy.deepcopy(model))])
def test_a_saved_model_holds_nothing_of_seqcheck(save):
    model = Model()
    files = []
    with seqcheck.guard(model):
        files.append(save(model))
        model.words(IDS)  # The guard now follows every layer, and waits for a gradient.
        files.append(save(model))
        loss = loss_of(model)
        files.append(save(model))
        loss.backward()
        files.append(save(model))
    files.append(save(model))
    assert not any(b"seqcheck" in file for file in files)


def doubled(_module, _args, output):
    return 2 * output


def test_a_copy_keeps_the_jobs_own_hooks_and_the_model_its_guard():
    model = Model()
    plain = model(IDS, MASK)
    handle = model.register_forward_hook(doubled)
    with seqcheck.guard(model) as guard:
        assert torch.equal(pickle.loads(pickle.dumps(model))(IDS, MASK), 2 * plain)
        handle.remove()
        train(model)
    assert "shift-exactly-once" in rules(guard.report, "passed")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "convert",
    [
        torch.jit.script,
        lambda model: torch.jit.trace(model, (IDS, MASK)),
        torch.fx.symbolic_trace,
        lambda model: torch.export.export(model, (IDS, MASK), strict=True).module(),
        lambda model: torch.export.export(model, (IDS, MASK), strict=False).module(),
        lambda model: lambda ids, mask: torch.vmap(model)(ids[None], mask[None])[0],
    ],
    ids=["script", "trace", "fx", "strict export", "export", "vmap"],
)
def test_a_guarded_model_can_be_exported(convert):
    model = Model()
    with seqcheck.guard(model) as guard:
        train(model)
        assert torch.allclose(convert(model)(IDS, MASK), model(IDS, MASK), atol=1e-6)
    assert guard.report.exit_code == 0


def test_a_model_that_raises_gives_its_own_error_and_is_still_guarded():
    model = Model()
    with seqcheck.guard(model) as guard:
        with pytest.raises(IndexError):
            model(IDS + 64, MASK)
        train(model)
    assert {(r.status, r.cases) for r in guard.report.results if r.rule in ON_TARGETS} == {
        ("passed", 3)
    }


def test_a_fault_in_the_guard_is_a_warning_even_where_warnings_are_errors(monkeypatch, capsys):
    monkeypatch.setattr(guard_module, "results_of", lambda *_: {}["fault"])
    model = Model()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        monkeypatch.setattr(guard_module.Guard, "_check_loader", lambda *_: None)
        with seqcheck.guard(model, on_failure="raise") as guard:
            train(model)
    assert guard.report.exit_code == 2
    assert "The guard failed with KeyError" in capsys.readouterr().err


def test_it_warns_at_the_first_step_if_its_model_is_trained_and_never_called(recwarn):
    model = Model()
    with seqcheck.guard(model) as guard:
        train(Model())
        assert alarms(recwarn) == []
        logits = model.head(F.embedding(IDS, model.words.weight))
        train(model, lambda _: logits.sum(), steps=1)
        (alarm,) = alarms(recwarn)
    assert "never called" in alarm and all(rule in alarm for rule in batch_rules())
    assert guard.report.exit_code == 2


def test_it_warns_as_the_process_ends_if_its_model_was_never_called():
    code = "import seqcheck, torch; seqcheck.guard(torch.nn.Embedding(8, 8))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "the model was never called" in done.stderr


class Takes(Model):
    def forward(self, input_ids, **_):
        return super().forward(input_ids, MASK)


PACKED = torch.arange(6).repeat(2, 2)


@pytest.mark.parametrize(
    ("inputs", "rule", "why"),
    [
        ({"position_ids": PACKED}, "documents-isolated", "how the model attends"),
        ({"attention_mask": torch.ones(2, 1, 12, 12)}, "documents-isolated", "dense mask"),
        ({"shift_labels": IDS + 1, "position_ids": IDS - 8}, "positions-correct", "sharded=False"),
    ],
)
def test_it_warns_once_of_a_rule_that_the_batch_keeps_it_from_applying(inputs, rule, why, recwarn):
    model = Takes()
    with seqcheck.guard(model) as guard:
        train(model, lambda _: F.cross_entropy(model(IDS, **inputs)[:, :-1].mT, IDS[:, 1:]))
    (alarm,) = (alarm for alarm in alarms(recwarn) if why in alarm)
    assert rule in alarm and rule in rules(guard.report, "inconclusive")


def test_steps_that_overflow_in_fp16_raise_no_alarm(recwarn):
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
    with seqcheck.guard(model) as guard:
        for _ in range(10):
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert scaler.get_scale() < 2**22 and alarms(recwarn) == []
    assert "shift-exactly-once" in rules(guard.report, "passed")
