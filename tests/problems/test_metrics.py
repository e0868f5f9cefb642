"""Metrics over the whole validation set, and which way is up."""

import csv

import pytest
import torch
import torchmetrics
from helpers import refuses
from real_tasks import LENGTHS, TOKENS, HeadFirst, X, Y, classifier, macro_f1, run_of, seeded
from sklearn import metrics as sklearn
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import optexplore as ox
from optexplore.problems import metrics

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SORTED = X[Y.argsort()], Y.sort().values


def auc(outputs, targets):
    return sklearn.roc_auc_score(targets == 1, outputs[:, 1])


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


@pytest.mark.parametrize("options", [{}, {"loss_fn": loss_fn}], ids=["criterion", "loss_fn"])
def test_f1_and_auc_are_over_the_whole_set(options):
    streaming = torchmetrics.F1Score("multiclass", num_classes=3, average="macro")
    given = {"f1": macro_f1, "auc": auc, "streamed": streaming}
    given |= {"of model": lambda m, b: macro_f1(m(b[0]), b[1])} if options else {}
    task = ox.Task(classifier(), (X, Y), SORTED, 5, metrics=given, **options)
    found = ox.sweep(task, "sgd", {"lr": [0.01, 0.1, 0.3]}, 10, device="cpu", metric="f1")
    run = found.run(2).advance()
    out, scores = run.model(X).detach(), run.evaluate()
    f1 = sklearn.f1_score(Y, out.argmax(1), average="macro")
    for name in given:
        truth = auc(out, Y) if name == "auc" else f1
        land = ox.landscape(run, size=3, data="valid", metric=name, exact=True)
        got = [scores[name], found.table[f"valid_{name}"][2], land.loss[1, 1]]
        assert got == pytest.approx([truth] * 3), name
    assert set(found.table.method) == {"batched"} and streaming.update_count == 0


@pytest.mark.parametrize("ignored", [0, 255])
def test_accuracy_leaves_out_ignored_labels_and_has_no_class_weights(ignored):
    labels = Y.where(torch.arange(48) % 5 > 1, ignored)
    criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 4, 9]).double(), ignore_index=ignored)
    run = run_of(ox.Task(classifier(), (X, labels), (X, labels), 7, criterion), 3)
    right = (run.model(X).argmax(1) == labels)[labels != ignored]
    assert run.evaluate()["accuracy"] == pytest.approx(right.double().mean().item())


def test_batches_of_different_lengths_are_joined_without_changing_the_metric():
    def collate(rows):
        return pad_sequence(rows, True), pad_sequence(rows, True, -100)

    given = {
        "tokens": lambda out, y: macro_f1(out.transpose(1, 2)[y >= 0], y[y >= 0]),
        "sentences": lambda out, y: ((out.argmax(1) == y) | (y < 0)).all(1).double().mean(),
    }
    rows = [tokens[:length] for tokens, length in zip(TOKENS, LENGTHS, strict=True)]
    data = DataLoader(rows, 4, collate_fn=collate)
    run = run_of(ox.Task(seeded(HeadFirst), data, data, metrics=given), 8, lr=0.2)
    inputs, labels = collate(rows)
    truth = {name: metric(run.model(inputs), labels).item() for name, metric in given.items()}
    assert {name: run.evaluate()[name] for name in given} == pytest.approx(truth)
    assert 0 < truth["sentences"] < 1


def test_past_the_memory_limit_only_a_mean_is_given(monkeypatch):
    def evaluate(metric, **options):
        task = ox.Task(classifier(), (X, Y), SORTED, 10, metrics={"it": metric}, **options)
        return ox.Run(task, device="cpu").evaluate()["it"]

    monkeypatch.setattr(metrics, "MOST_BYTES", 700)
    assert evaluate(lambda out, y: out.mean()) == pytest.approx(classifier()(X).mean().item())
    assert evaluate(lambda m, b: b[0].mean(), loss_fn=loss_fn) == pytest.approx(X.mean().item())
    with refuses("'it' must see all the outputs.*torchmetrics"):
        evaluate(lambda out, y: out.max())
    with refuses("'it' cannot be taken over the whole set"):
        evaluate(lambda m, b: b[0].max(), loss_fn=loss_fn)


def test_a_loss_fn_can_name_its_outputs_and_is_asked_to():
    def by_hand(model, batch, tell):
        out = model(batch[0])
        loss = -out.log_softmax(1).gather(1, batch[1][:, None]).mean()
        return {"loss": loss, "outputs": out, "targets": batch[1]} if tell else loss

    def evaluate(metric, tell):
        options = {"loss_fn": lambda m, b: by_hand(m, b, tell), "metrics": {"f1": metric}}
        return ox.Run(ox.Task(classifier(), (X, Y), SORTED, 5, **options), device="cpu").evaluate()

    assert evaluate(macro_f1, True)["f1"] == macro_f1(classifier()(X), Y)
    with refuses("'outputs': ..., 'targets'"):
        evaluate(torchmetrics.Accuracy("multiclass", num_classes=3), False)


def test_the_direction_comes_from_the_argument_the_metric_or_its_name():
    declared = torchmetrics.Accuracy("multiclass", num_classes=3)
    given = {"macro_f1": macro_f1, "declared": declared, "mine": macro_f1}
    task = ox.Task(classifier(), (X, Y), SORTED, 8, metrics=given)

    def best(**options):
        return ox.sweep(task, "sgd", {"lr": [0.0, 0.5]}, 30, device="cpu", **options).best

    assert (
        best(metric="macro_f1")
        == best(metric="declared")
        == best(metric="mine", maximize=True)
        == 1
    )
    assert best(metric="macro_f1", maximize=False) == 0
    with refuses("high 'mine' is good"):
        best(metric="mine")
    with refuses("Did you mean 'mine'"):
        best(metric="mien")
    racers = {"stuck": ox.SGD(lr=0), "moving": ox.SGD(lr=0.5)}
    assert ox.compare(task, racers, 1, 30, 3, search=(), metric="macro_f1").winner == "moving"


@pytest.mark.parametrize("name", ["a\rb", "a\nb", 'a,"b', "%{x}"])
def test_a_metrics_name_stays_text(name, tmp_path):
    task = ox.Task(classifier(), (X, Y), (X, Y), metrics={name: macro_f1})
    run = run_of(task, 2)
    run.save(tmp_path / "run")
    assert ox.Run.load(tmp_path / "run", task, device="cpu").history.equals(run.history)
    ox.sweep(task, steps=1).to_csv(tmp_path / "table.csv")
    with (tmp_path / "table.csv").open(encoding="utf-8-sig", newline="") as file:
        header, _ = csv.reader(file)
    assert f"valid_{name}" in header
    assert "%{x}" not in ox.landscape(run, size=3, metric=name).plot().data[0].hovertemplate
