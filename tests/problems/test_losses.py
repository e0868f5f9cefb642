"""What a loss is a mean over, in accumulation, validation, sweeps and probes."""

import copy
import functools
import warnings
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import transformers
from helpers import refuses
from real_tasks import (
    LENGTHS,
    MASK,
    TOKENS,
    Tempered,
    X,
    Y,
    classifier,
    flat,
    in_order,
    plain_loop,
    run_of,
    seeded,
)
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

import optexplore as ox
from optexplore.runs.trainer import compiled_score

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
WEIGHT = torch.tensor([1.0, 4, 9], dtype=torch.float64)
RAGGED = Y.where((torch.arange(48) % 16 >= 8) | (torch.arange(48) % 8 == 0), -100)
CRITERIA = {
    "padded": (None, RAGGED),
    "class weights": (nn.CrossEntropyLoss(WEIGHT, label_smoothing=0.1), RAGGED),
    "ignore 0": (nn.CrossEntropyLoss(ignore_index=0), Y),
    "partial": (
        functools.partial(F.cross_entropy, ignore_index=255),
        RAGGED.where(RAGGED >= 0, 255),
    ),
    "lambda": (lambda out, y: 2 * F.nll_loss(out.log_softmax(1), y, WEIGHT), RAGGED),
    "summed": (nn.CrossEntropyLoss(reduction="sum"), RAGGED),
    "probabilities": (nn.CrossEntropyLoss(WEIGHT), X[:, :3].softmax(1)),
    "masked mse": (lambda out, y: F.mse_loss(out[y >= 0, 0], y[y >= 0].double()), RAGGED),
}


def centre(source, **options):
    return ox.landscape(source, size=3, span=0.1, exact=True, **options).loss[1, 1]


@pytest.mark.parametrize("name", CRITERIA)
def test_batches_combine_as_one_big_batch(name):
    given, labels = CRITERIA[name]
    criterion, model = given or F.cross_entropy, classifier()
    task = ox.Task(model, in_order(X, labels), in_order(X, labels, size=5), criterion=given)
    run = run_of(task, 3, 0.02, accumulate=2)
    truth, losses = plain_loop(
        model, in_order(X, labels, size=16), lambda m, b: criterion(m(b[0]), b[1]), 0.02
    )
    torch.testing.assert_close(flat(run.model), flat(truth))
    np.testing.assert_allclose(run.history.loss, losses)
    whole = criterion(truth(X), labels).item()
    assert run.evaluate()["loss"] == pytest.approx(whole)
    if name != "summed":
        assert centre(run, data="valid") == pytest.approx(whole)
    found = ox.sweep(task, "sgd", {"lr": [0.01, 0.02, 0.03]}, 6, device="cpu")
    assert set(found.table.method) == {"batched"}
    alone = found.run(1).advance().model
    assert found.table.valid_loss[1] == pytest.approx(criterion(alone(X), labels).item())


def test_a_causal_models_shifted_labels():
    sizes = {"vocab_size": 9, "n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 8}
    off = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    model = seeded(lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **off)))
    rows = [
        {"input_ids": tokens, "attention_mask": mask, "labels": tokens.where(mask, -100)}
        for tokens, mask in zip(TOKENS, MASK, strict=True)
    ]
    calls = []

    def right(outputs, targets):
        return (outputs.argmax(-1) == targets)[targets != -100].double().mean()

    metrics = {"right": right, "rows": lambda m, b: calls.append(m.training) or len(b["labels"])}
    task = ox.Task(model, DataLoader(rows, 4), DataLoader(rows, 5), metrics=metrics)
    run = run_of(task, 3, accumulate=2)
    truth, losses = plain_loop(model, DataLoader(rows, 8), lambda m, b: m(**b).loss)
    torch.testing.assert_close(flat(run.model), flat(truth), atol=1e-6, rtol=0)
    np.testing.assert_allclose(run.history.loss, losses, rtol=1e-5)
    (whole,) = DataLoader(rows, 24)
    out = truth(**whole)
    assert run.evaluate() == pytest.approx(
        {
            "loss": out.loss.item(),
            "right": right(out.logits[:, :-1], whole["labels"][:, 1:]).item(),
            "rows": 24,
        }
    )
    assert calls and not any(calls)


def masked(model, batch):
    x, y = batch
    return ((model(x)[:, 0] - y) ** 2 * (y >= 0)).sum() / (y >= 0).sum()


def noisy(model, batch):
    torch.rand(1)
    return masked(model, batch)


def errors(model, batch):
    return (model(batch[0])[:, 0] - batch[1]) ** 2


def guarded(model, batch):
    if not (known := batch[1] >= 0).any():
        return 0 * errors(model, batch).sum()
    return errors(model, batch)[known].mean()


BY_HAND = {
    "quotient": masked,
    "random": noisy,
    "guarded": guarded,
    "shares": lambda m, b: errors(m, b) @ ((b[1] >= 0).double() / (b[1] >= 0).sum().clamp(min=1)),
    "at least 1": lambda m, b: (errors(m, b) * (b[1] >= 0)).sum() / max(1, int((b[1] >= 0).sum())),
    "clamped": lambda m, b: (errors(m, b) * (b[1] >= 0)).sum() / (b[1] >= 0).sum().clamp(min=1),
    "after a penalty": lambda m, b: m[0].weight.square().mean() / 2 + masked(m, b),
    "a mean of means": lambda m, b: m(b[0]).square().mean(0).mean() / 2,
    "row by row": lambda m, b: (
        sum(m(x)[: 1 + int(y) % 3].mean() for x, y in zip(*b, strict=True)) / len(b[0])
    ),
}


@pytest.mark.parametrize("name", BY_HAND)
def test_a_hand_written_mean_is_the_whole_sets(name):
    loss_fn, labels = BY_HAND[name], RAGGED.where(torch.arange(48) >= 13, -100)
    labels[0] = 1
    data = in_order(X, labels), in_order(X, labels, size=7)
    run = run_of(ox.Task(classifier(), *data, loss_fn=loss_fn), 3, 0.02, accumulate=2)
    truth, _ = plain_loop(classifier(), in_order(X, labels, size=16), loss_fn, 0.02)
    torch.testing.assert_close(flat(run.model), flat(truth))
    assert (
        run.evaluate()["loss"] == pytest.approx(loss_fn(truth, (X, labels)).item()) == centre(run)
    )
    task = ox.Task(classifier(), in_order(X, labels, size=24), data[1], loss_fn=loss_fn)
    found = ox.sweep(task, "sgd", {"lr": [0.01, 0.02, 0.03]}, 2, device="cpu")
    alone = found.run(1).advance().model
    assert found.table.valid_loss[1] == pytest.approx(loss_fn(alone, (X, labels)).item())


@pytest.mark.parametrize("loss_fn", [masked, lambda m, b: F.cross_entropy(m(b[0]), b[1])])
def test_compiling_changes_no_count(loss_fn, monkeypatch):
    def traced_only(function, dynamic, options):
        return torch._dynamo.optimize("eager", dynamic=dynamic)(function)

    task = ox.Task(classifier(), in_order(X, RAGGED), in_order(X, RAGGED), loss_fn=loss_fn)
    model = run_of(task, 1).model
    monkeypatch.setattr(torch, "compile", traced_only)
    with warnings.catch_warnings(action="ignore"):  # dynamo's own
        assert compiled_score(task)(task, model, (X, RAGGED), True).count == (RAGGED >= 0).sum()


def test_a_hand_written_sum_is_added_up():
    def loss_fn(model, batch):
        return errors(model, batch).sum()

    task = ox.Task(classifier(), in_order(X, Y), in_order(X, Y, size=7), loss_fn=loss_fn)
    run = run_of(task, 3, 0.002, accumulate=2)
    truth, _ = plain_loop(classifier(), in_order(X, Y, size=16), loss_fn, 0.002)
    assert run.evaluate()["loss"] == pytest.approx(loss_fn(truth, (X, Y)).item())


def test_a_masked_mean_accumulates_over_a_stream():
    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            return zip(X, RAGGED, strict=True)

    with pytest.warns(match="cannot be rewound"):
        run = run_of(ox.Task(classifier(), Rows(), None, 8, loss_fn=masked), 3, accumulate=2)
    truth, _ = plain_loop(classifier(), in_order(X, RAGGED, size=16), masked)
    torch.testing.assert_close(flat(run.model), flat(truth))


def test_a_loss_that_is_no_mean_is_refused_and_count_mends_it():
    data = in_order(X, RAGGED)
    for loss_fn in (
        lambda m, b: masked(m, b).sqrt(),
        lambda m, b: noisy(m, b) + m(b[0]).square().mean(),
    ):
        run_of(ox.Task(classifier(), data, loss_fn=loss_fn), 1)  # nothing is combined
        for use in (
            lambda t: run_of(t, 1, accumulate=2),
            lambda t: run_of(t, 1),
            lambda t: ox.sweep(t, steps=1),
        ):
            with refuses("count="):
                use(ox.Task(classifier(), data, data, loss_fn=loss_fn))
    task = ox.Task(classifier(), data, data, loss_fn=masked, count=lambda b: len(b[0]))
    run = run_of(task, 1)
    by_batch = np.mean([masked(run.model, batch).item() for batch in data])
    assert run.evaluate()["loss"] == pytest.approx(by_batch)
    with refuses(r"count\(batch\)=-1"):
        run_of(ox.Task(classifier(), data, loss_fn=masked, count=lambda b: -1), 1)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("kind", ["criterion", "loss_fn", "count", "weightless"])
def test_a_batch_in_which_nothing_counts_adds_nothing(kind, accumulate):
    labels = Y.clone()
    labels[8:32] = 0 if kind == "weightless" else -100
    weight = WEIGHT - 1 if kind == "weightless" else None
    loss_fn = masked if kind == "count" else lambda m, b: F.cross_entropy(m(b[0]), b[1], weight)
    options = {
        "criterion": {},
        "count": {"loss_fn": loss_fn, "count": lambda b: (b[1] >= 0).sum()},
    }.get(kind, {"loss_fn": loss_fn})
    task = ox.Task(classifier(), in_order(X, labels), in_order(X, labels), **options)
    run = run_of(task, 6 // accumulate, accumulate=accumulate)
    batches = list(in_order(X, labels, size=8 * accumulate))
    useful = [loss_fn(classifier(), batch).isfinite().item() for batch in batches]
    truth, _ = plain_loop(
        classifier(), [b for b, ok in zip(batches, useful, strict=True) if ok], loss_fn
    )
    torch.testing.assert_close(flat(run.model), flat(truth))
    assert run.status == "finished" and run.history["empty"].isna().tolist() == useful
    assert run.evaluate()["loss"] == pytest.approx(loss_fn(truth, (X, labels)).item())
    assert len(run.plot().data[0].x) == sum(useful)
    grid, config = {"lr": [0.03, 0.1, 0.2]}, ox.SGD(momentum=0.5)
    table = ox.sweep(task, config, grid, run.steps, accumulate=accumulate, device="cpu").table
    assert table.valid_loss[1] == pytest.approx(run.evaluate()["loss"])


def test_parts_are_recorded_weighted_drawn_and_saved(tmp_path):
    def loss_fn(model, batch):
        fit, size = F.cross_entropy(model(batch[0]), batch[1]), model[0].weight.square().mean()
        return {"loss": fit + size, "fit": fit, "size": size}

    task = ox.Task(classifier(), in_order(X, RAGGED), in_order(X, RAGGED), loss_fn=loss_fn)
    run = run_of(task, 3, accumulate=2)
    first = loss_fn(classifier(), (X[:16], RAGGED[:16]))
    assert run.history.loc[0, list(first)].tolist() == pytest.approx(
        [v.item() for v in first.values()]
    )
    last = {name: value.item() for name, value in loss_fn(run.model, (X, RAGGED)).items()}
    assert (
        run.evaluate() == pytest.approx(last) and run.history.valid_fit[2] == run.evaluate()["fit"]
    )
    assert {"fit", "size"} <= {trace.name for trace in run.plot().data}
    assert centre(run, metric="fit") == pytest.approx(last["fit"])
    run.save(tmp_path / "run")
    assert ox.Run.load(tmp_path / "run", task, device="cpu").history.equals(run.history)
    one = torch.ones((), requires_grad=True)
    for given, message in (
        ({"kl": one}, "under 'loss'"),
        ({"loss": one, "lr": 1}, "called 'lr'"),
        ({"loss": one, "z": X}, "'z' of the loss"),
    ):
        with refuses(message):
            run_of(ox.Task(classifier(), (X, Y), loss_fn=lambda m, b, given=given: given), 1)


def test_a_criterion_with_parameters_trains_rewinds_and_saves_on_a_copy(tmp_path):
    criterion, model = Tempered(), classifier()
    task = ox.Task(model, in_order(X, Y), (X, Y), criterion=criterion)
    run = run_of(task, 6)
    both = nn.ModuleList([model, criterion])
    truth, _ = plain_loop(both, in_order(X, Y), lambda m, b: m[1](m[0](b[0]), b[1]))
    assert torch.equal(flat(run.model, run.criterion), flat(truth)) and truth[1].scale != 1
    assert criterion.scale == 1 and criterion.scale.grad is None
    assert run.model.state_dict().keys() == model.state_dict().keys()
    assert centre(run) == pytest.approx(truth[1](truth[0](X), Y).item())
    run.save(tmp_path / "run")
    loaded = ox.Run.load(tmp_path / "run", task, device="cpu")
    for twin in (run.fork(at=2), loaded, loaded.fork(at=1)):
        assert torch.equal(flat(twin.advance().model, twin.criterion), flat(truth))
    found = ox.sweep(task, ox.SGD(momentum=0.5), {"lr": [0.01, 0.1, 0.2]}, 6, device="cpu")
    assert found.table.valid_loss[1] == run.evaluate()["loss"]
    another = ox.Task(run.model, (X, Y))
    assert another.loss(run.model, (X, Y)) == F.cross_entropy(run.model(X), Y)


def test_a_loss_that_differentiates_by_its_inputs():
    def residual(model, batch):  # of u' = u
        x = batch[0].detach().requires_grad_()
        u = model(x)
        return (torch.autograd.grad(u.sum(), x, create_graph=True)[0] - u).square().mean()

    model = seeded(lambda: nn.Sequential(nn.Linear(1, 5), nn.Tanh(), nn.Linear(5, 1)))
    task = ox.Task(model, in_order(X[:, :1]), in_order(X[:, :1]), loss_fn=residual)
    run = run_of(task, 6)
    whole = residual(plain_loop(model, in_order(X[:, :1]), residual)[0], [X[:, :1]]).item()
    assert run.evaluate()["loss"] == pytest.approx(whole) == centre(run)
    assert ox.sharpness(run).converged and np.isfinite(ox.lr_find(run, steps=20).losses[:, 0]).all()
    table = ox.sweep(task, ox.SGD(momentum=0.5), {"lr": [0.01, 0.1, 0.2]}, 6, device="cpu").table
    assert table.valid_loss[1] == pytest.approx(whole)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 3))

    def forward(self, x, y=None):
        return {"class": F.cross_entropy(self.body(x), y)} if self.training else [self.body(x)]


def test_a_model_that_gives_a_loss_only_in_train_mode():
    def task(**options):
        return ox.Task(
            seeded(Detector), (X, Y), (X, Y), 8, loss_fn=lambda m, b: m(*b)["class"], **options
        )

    with pytest.raises(TypeError) as raised:
        run_of(task(), 1)
    assert "valid_mode='train'" in raised.value.__notes__[0]
    right = {"right": lambda m, b: (m(b[0])[0].argmax(1) == b[1]).double().mean()}
    run = run_of(task(valid_mode="train", metrics=right), 6, eval_every=2)
    out = copy.deepcopy(run.model).eval().body(X)
    truth = {
        "loss": F.cross_entropy(out, Y).item(),
        "right": (out.argmax(1) == Y).double().mean().item(),
    }
    assert run.evaluate() == pytest.approx(truth) and centre(run) == pytest.approx(truth["loss"])
    assert run.model.body[0].num_batches_tracked == 6


@pytest.mark.parametrize("kind", ["criterion", "loss_fn", "by hand"])
def test_a_half_precision_model_does_not_round_its_targets(kind):
    model = nn.Linear(4, 1).bfloat16()
    nn.init.zeros_(model.weight), nn.init.constant_(model.bias, 1000)
    data = X.float(), torch.full((48, 1), 1001.0)
    options = {
        "criterion": {"criterion": nn.MSELoss()},
        "loss_fn": {"loss_fn": lambda m, b: F.mse_loss(m(b[0]), b[1])},
        "by hand": {"loss_fn": lambda m, b: (m(b[0]) - b[1]).square().mean()},
    }
    run = run_of(ox.Task(model, data, data, **options[kind]), 1, lr=0.0)
    with pytest.warns(match="same all over"):  # bfloat16 has nothing between 1000 and 1004
        assert run.history.loss[0] == run.evaluate()["loss"] == centre(run) == 1


@dataclass
class Graphs:
    nodes: torch.Tensor
    owner: torch.Tensor
    labels: torch.Tensor


def test_graphs_and_packed_sequences_are_counted_and_fingerprinted():
    def graphs(rows):
        owner = torch.cat([torch.full((len(x),), index) for index, (x, _) in enumerate(rows)])
        return Graphs(torch.cat([x for x, _ in rows]), owner, torch.stack([y for _, y in rows]))

    def pooled(model, batch):
        out = model(batch.nodes)
        return out.new_zeros(len(batch.labels), 3).index_add(0, batch.owner, out)

    def packed(rows):
        return pack_sequence([x for x, _ in rows], False), torch.stack([y for _, y in rows])

    def last_state(model, batch):
        return (model(batch[0])[1][0, :, 0] - batch[1]).square().mean()

    rows = [(X[index : index + length], Y[index]) for index, length in enumerate(LENGTHS)]
    for model, collate, loss_fn in (
        (classifier(), graphs, lambda m, b: F.cross_entropy(pooled(m, b), b.labels)),
        (seeded(lambda: nn.GRU(4, 3)), packed, last_state),
    ):
        data, other = (DataLoader(each, 5, collate_fn=collate) for each in (rows, rows[::-1]))
        task = ox.Task(model, data, data, loss_fn=loss_fn)
        run = run_of(task, 2, accumulate=2)
        assert run.evaluate()["loss"] == pytest.approx(loss_fn(run.model, collate(rows)).item())
        assert task.fingerprint != ox.Task(model, other, loss_fn=loss_fn).fingerprint
    data = DataLoader(rows, 5, collate_fn=graphs)  # its first tensor counts nodes, not graphs
    task = ox.Task(classifier(), data, data, loss_fn=lambda m, b: pooled(m, b).square().mean())
    run = run_of(task, 1)
    assert run.evaluate()["loss"] == pytest.approx(task.loss(run.model, graphs(rows)).item())
    with refuses("cannot be stacked"):
        ox.Run(ox.Task(classifier(), [graphs(rows)] * 3, loss_fn=pooled))


def test_steps_that_the_scaler_skips_are_in_the_history():
    model, x = nn.Linear(4, 3), 30 * X.float()
    run = run_of(ox.Task(model, in_order(x, Y)), 12, 1e-3, precision="fp16")
    opt, scaler = torch.optim.SGD(model.parameters(), 1e-3, 0.5), torch.amp.GradScaler("cpu")
    skipped = []
    for inputs, targets in [*in_order(x, Y)] * 2:
        before = flat(model)
        opt.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(inputs), targets)
        scaler.scale(loss).backward(), scaler.step(opt), scaler.update()
        skipped.append(torch.equal(before, flat(model)))
    assert run.history.skipped.tolist() == skipped and 0 < sum(skipped) < 12
    assert torch.equal(flat(run.model), flat(model))


def test_a_subclass_of_task_has_its_own_methods_used():
    class Doubled(ox.Task):
        def loss(self, model, batch):
            return 2 * super().loss(model, batch)

    class Measured(ox.Task):
        def measure(self, model, batch):
            return {**super().measure(model, batch), "first": batch[0][:, 0].mean()}

    doubled, measured = (
        run_of(cls(classifier(), in_order(X, Y), (X, Y)), 6) for cls in (Doubled, Measured)
    )
    truth, _ = plain_loop(
        classifier(), in_order(X, Y), lambda m, b: 2 * F.cross_entropy(m(b[0]), b[1])
    )
    assert torch.equal(flat(doubled.model), flat(truth)) and "accuracy" in doubled.evaluate()
    assert measured.evaluate()["first"] == pytest.approx(X[:, 0].mean().item())


@pytest.mark.parametrize(
    "loss",
    [
        functools.partial(F.l1_loss, weight=X[:, 3:].abs()),
        functools.partial(F.mse_loss, weight=X[:, 3:].abs()),
        functools.partial(F.huber_loss, delta=0.1),
        functools.partial(F.smooth_l1_loss, beta=0.1),
        functools.partial(F.poisson_nll_loss, full=True),
        nn.BCEWithLogitsLoss(X[:, 3:].abs(), pos_weight=WEIGHT[2:]),
    ],
)
def test_watching_a_loss_changes_no_bit_of_it(loss):
    def loss_fn(model, batch):
        return loss(model(batch[0])[:, :1], batch[1][:, None] / 2.0 * X[:, :1].sigmoid())

    run = run_of(ox.Task(classifier(), in_order(X, Y, size=48), loss_fn=loss_fn), 2)
    assert run.history.loss.tolist() == plain_loop(classifier(), [(X, Y)] * 2, loss_fn)[1]


def test_ready_made_batches_are_tested_by_their_rows():
    batches = DataLoader(list(in_order(X, RAGGED, size=16)), batch_size=None)
    run_of(ox.Task(classifier(), batches, batches, loss_fn=lambda m, b: m(b[0]).square().mean()), 1)
    run = run_of(ox.Task(classifier(), batches, batches, loss_fn=masked), 1)
    assert run.evaluate()["loss"] == pytest.approx(masked(run.model, (X, RAGGED)).item())


def test_a_copy_of_a_model_calls_its_own_layers_through_a_lambda():
    from optexplore.problems.models import copy_module

    model = torch.nn.ModuleDict({"layer": torch.nn.Linear(2, 1)})
    model.forward = lambda x: model.layer(x)
    twin = copy_module(model)
    twin(torch.ones(2)).backward()
    assert twin.layer.bias.grad == 1 and model.layer.bias.grad is None
