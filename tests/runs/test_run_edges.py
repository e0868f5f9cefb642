"""Models and data that keep state, or count examples, in unusual ways."""

import pandas as pd
import pytest
import torch
from helpers import refuses, watched
from tasks import X, Y, awkward_run
from torch import nn
from torch.nn import functional as F

import optexplore as ox
from optexplore.runs import history


class Stateful(nn.Module):
    """A moving-average teacher, a counter, a late buffer, a sparse one, and a renormed table."""

    def __init__(self):
        super().__init__()
        self.student, self.teacher = nn.Linear(4, 2), nn.Linear(4, 2).requires_grad_(False)
        self.table, self.calls = nn.Embedding(2, 2, max_norm=0.1), 0
        self.register_buffer("first", None)
        self.register_buffer("mix", torch.eye(4).to_sparse())

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]

    def forward(self, x):
        if self.training:
            self.calls += 1
            self.teacher.weight.data.lerp_(self.student.weight.data, 0.3)
            self.first = x.mean() if self.first is None else self.first
        x = (self.mix @ x.T).T + (0 if self.first is None else self.first)
        rows = torch.tensor(self.calls % 2 if self.training else [0, 1])
        return self.student(x) + self.teacher(x) / (1 + self.calls) + self.table(rows).sum(0)


def test_all_of_a_models_state_is_rewound_and_saved(tmp_path):
    task = ox.Task(Stateful, (X, Y), (X, Y), batch_size=8)
    run, quiet = (ox.Run(task, ox.Adam(lr=0.1), 20, device="cpu", eval_every=n) for n in (3, 99))
    run.advance(9).save(tmp_path / "run")
    loaded = ox.Run.load(tmp_path / "run", task, device="cpu")
    run.advance()
    for twin in (run.fork(at=0), run.fork(at=7), loaded.fork(at=2), loaded, quiet):
        assert twin.advance().history.loss.equals(run.history.loss)


def test_ignored_labels_have_no_weight():
    labels = Y.clone()
    labels[:11] = -100
    task = ox.Task(nn.Linear(4, 2), (X, Y), (X, labels), 8, nn.CrossEntropyLoss())
    run = ox.Run(task, "sgd", device="cpu")
    assert run.evaluate()["loss"] == pytest.approx(F.cross_entropy(run.model(X), labels).item())


def test_a_layer_in_eval_mode_and_a_gradient_hook_are_kept():
    model = nn.Sequential(nn.BatchNorm1d(4).eval(), nn.Linear(4, 2))
    model[1].weight.register_hook(torch.zeros_like)
    run = ox.Run(ox.Task(model, (X, Y), (X, Y)), "sgd", 5, device="cpu").advance().fork(at=3)
    assert run.model[0].num_batches_tracked == 0
    assert torch.equal(run.model[1].weight, model[1].weight)
    assert not torch.equal(run.model[1].bias, model[1].bias)


def test_tasks_that_would_look_fine_and_mean_nothing():
    with refuses("MSELoss"):
        ox.Task(nn.Linear(4, 1), (X, X[:, :1]))
    with refuses("one output"):
        ox.Run(ox.Task(nn.Linear(4, 1), list(zip(X, X[:, :1], strict=True))), "sgd").advance(1)
    with refuses("which columns"):
        ox.Task(nn.Linear(4, 2), pd.DataFrame(X.numpy()))
    task = ox.Task(nn.Linear(4, 2), (X, Y), (X, Y), metrics={"each": lambda out, y: out})
    with refuses("'each' should give one number"):
        ox.Run(task, "sgd").evaluate()


def test_another_architecture_of_the_same_shapes_is_refused(tmp_path):
    a, b = (ox.Task(nn.Sequential(nn.Linear(4, 2), f()), (X, Y)) for f in (nn.ReLU, nn.Tanh))
    ox.Run(a, "sgd", 2).advance().save(tmp_path / "run")
    with refuses("another model"):
        ox.Run.load(tmp_path / "run", b)


def test_forking_in_inference_mode():
    run = awkward_run(steps=12).advance()
    with torch.inference_mode():
        twin = run.fork(at=5)
    assert twin.advance().history.equals(run.history)


def test_an_interrupt_while_a_row_is_being_written(monkeypatch):
    expected, checks, real = awkward_run(steps=9).advance(), iter(range(99)), history.math.isfinite

    class Interrupting:
        nan = float("nan")

        def isfinite(number):
            if next(checks) == 4:
                raise KeyboardInterrupt
            return real(number)

    monkeypatch.setattr(history, "math", Interrupting)
    run = awkward_run(steps=9)
    with pytest.raises(KeyboardInterrupt):
        run.advance()
    assert run.advance().history.equals(expected.history)


def test_watching_a_plain_optimizer_that_takes_a_closure():
    weight = torch.tensor([3.0], requires_grad=True)
    opt = torch.optim.SGD([weight], lr=1.0)
    panel = ox.watch(opt)
    panel.set(clip_norm=1)
    opt.step(lambda: (loss := weight.square().sum()).backward() or loss)
    assert watched(panel).loc[0, ["loss", "grad_norm"]].tolist() == [9, 6]
    assert weight.item() == pytest.approx(2)


def test_a_callback_may_move_the_run_or_bring_it_back_from_a_divergence():
    run, calm = (ox.Run("spirals", ox.SGD(lr=0.1), 30, device="cpu") for _ in range(2))
    run.advance(until=lambda: run.step == 5 and not run.advance(3))
    assert run.history.equals(calm.advance().history)

    def rescue():
        if run.status == "diverged":
            run.set(lr=0.1)

    run = ox.Run("spirals", ox.SGD(lr=1e30), 30, device="cpu")
    assert run.advance(until=rescue).status == "finished" and run.history.equals(calm.history)


def test_a_path_can_be_replayed_in_inference_mode():
    run = ox.Run("spirals", "adam", 20, device="cpu").advance()
    with torch.inference_mode():
        land = ox.landscape(run, "pca", 3, samples=16)
    assert land.paths.equals(ox.landscape(run, "pca", 3, samples=16).paths)
