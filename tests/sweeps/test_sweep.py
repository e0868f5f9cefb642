import itertools
import json
import multiprocessing
import os
import shutil
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from browser.lab import wait_for
from helpers import BUILT_IN, DATA, refuses
from tasks import Augmented, Awkward, X, Y
from torch import nn
from torch.nn import functional as F

import optexplore as ox
from optexplore.progress import listening

RATES = {"lr": [1e-3, 3e-3, 1e-2]}


def exact_task():
    def model():
        made = Awkward().double()
        made.rest.insert(0, nn.Tanh())  # or a bias's gradient is pure rounding, whose sign differs
        return made

    return ox.Task(model, Augmented(), (X, Y), batch_size=8)


def assert_rows_equal_runs(result):
    for row in result.table.itertuples():
        run = result.run(row.Index).advance()
        assert run.setup.seed == row.seed
        assert row.valid_loss == pytest.approx(run.evaluate()["loss"], rel=1e-7)


@pytest.mark.parametrize("name", BUILT_IN)
def test_lanes_equal_runs_in_float64(name):
    config = ox.optimizer(name, lr=0.01, schedule=None if name == "rprop" else ox.Cosine(warmup=3))
    config = config.replace(groups=[ox.Group("rest", lr_mult=2)], decay_bias_and_norm=False)
    grid = {"lr": [1e-3, 1e-2], "clip_norm": [0.3, 10.0]}
    result = ox.sweep(exact_task(), config, grid, steps=12, evaluations=3, device="cpu")
    assert (set(result.table.method) == {"batched"}) == (name not in ("soap", "prodigy"))
    assert_rows_equal_runs(result)


def test_seeds_schedules_batch_sizes_and_switches():
    grid = {
        "momentum": [0.0, 0.5, 0.9],
        "schedule.warmup": [0, 4],
        "batch_size": [5, 16],
        "amsgrad": [False, True],
    }
    result = ox.sweep(
        exact_task(), ox.Adam(lr=0.02, schedule="linear"), grid, 8, seeds=2, device="cpu"
    )
    assert list(result.table.columns[:6]) == [*grid, "seed", "valid_loss"]
    assert result.table.valid_loss.nunique() == 48 and set(result.table.method) == {"batched"}
    assert_rows_equal_runs(result)


def make_task(width, noise=0.0):
    x = X + noise * torch.randn_like(X)
    layers = nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 2)
    return ox.Task(nn.Sequential(*layers).double(), (x, Y), (x, Y), 8)


def test_the_task_the_optimizer_and_a_group_can_vary(tmp_path):
    config = ox.Adam(lr=0.05, schedule="cosine", groups=[ox.Group("2.weight")])
    grid = {"task.width": [3, 5], "task.noise": 1.0, "optimizer": ["sgd", "lion"]}
    grid["groups.2.weight.lr_mult"] = [0.5, 2]

    def call():
        return ox.sweep(make_task, config, grid, 6, store=tmp_path, device="cpu")

    result = call()
    for (width, _, name, mult), loss in zip(
        itertools.product([3, 5], [1.0], ["sgd", "lion"], [0.5, 2]),
        result.table.valid_loss,
        strict=True,
    ):
        torch.manual_seed(0)
        groups = [ox.Group("2.weight", lr_mult=mult)]
        alone = ox.optimizer(name, lr=0.05, schedule="cosine", groups=groups)
        run = ox.Run(make_task(width, 1.0), alone, 6, device="cpu").advance()
        assert loss == pytest.approx(run.evaluate()["loss"], rel=1e-7)
    assert_rows_equal_runs(result)
    again, taken = steps_taken(call)
    assert taken == 0 and again.table.equals(result.table)
    assert len({trace.name for trace in result.plot("task.width").data}) == 2


@pytest.mark.filterwarnings("ignore:.*edge")
def test_batch_sizes_get_equal_examples_unless_steps_are_asked_for():
    seen = []

    def criterion(outputs, targets):
        seen.extend(targets.tolist() if outputs.requires_grad else [])
        return F.cross_entropy(outputs, targets)

    task = ox.Task(nn.Linear(4, 2), (X, Y), (X, Y), 1, criterion)
    grid = {"batch_size": [7, 16, 10 * len(X)]}
    for budget, wanted in (({}, 300), ({"examples": 100, "accumulate": 2}, 100)):
        result = ox.sweep(task, "sgd", grid, device="cpu", **budget)
        assert f"Each trial had {wanted} examples" in repr(result)
        for row in result.table.itertuples():
            run = result.run(row.Index).advance(1)  # a first step also tries the loss out
            seen.clear()
            run.advance()
            step = min(len(X), row.batch_size * run.setup.accumulate)
            assert wanted <= row.examples == step + len(seen) < wanted + step
    assert "3 steps, so larger batches saw more" in repr(ox.sweep(task, "sgd", grid, 3))
    result = ox.compare(task, ["sgd", "adam"], 2, seeds=2, search={"batch_size": (8, 32)})
    assert "Each trial had 300 examples" in repr(result)
    for trial in result.entries[0].tuning:
        assert trial.checkpoints[-1] == pytest.approx(300 / trial.setting["batch_size"], rel=0.5)


def test_every_batch_size_is_validated_alike():
    def contrastive(model, batch):
        codes = model(batch[0])
        return F.cross_entropy(codes @ codes.T, torch.arange(len(codes)))

    task = ox.Task(nn.Linear(4, 2), (X, Y), (X, Y), 8, loss_fn=contrastive)
    result = ox.sweep(task, ox.SGD(lr=0), {"batch_size": [2, 16]}, 1, device="cpu")
    assert result.table.valid_loss.tolist() == [ox.Run(task, device="cpu").evaluate()["loss"]] * 2


@pytest.mark.filterwarnings("error:.*run again")
def test_predicates_of_one_name_are_told_apart(tmp_path):
    def call():
        groups = [ox.Group(lambda name, p, n=n: p.ndim == n, lr_mult=0) for n in (1, 2)]
        grid = {"groups": groups, **RATES}
        return ox.sweep(make_task(3), "sgd", grid, 3, store=tmp_path, device="cpu")

    torch.manual_seed(0)
    assert_rows_equal_runs(result := call())
    torch.manual_seed(0)
    again, taken = steps_taken(call)
    assert taken == 0 and again.table.valid_loss.equals(result.table.valid_loss)


class Branching(nn.Linear):
    def forward(self, x):
        if self.weight.abs().max() > 50:
            raise KeyError("too large")
        return super().forward(x)


def test_failures_are_recorded_and_disturb_no_other():
    result = ox.sweep(ox.Task(Branching(4, 2), (X, Y), (X, Y)), "adam", {"lr": [0.01, 100, 0.1]}, 9)
    assert list(result.table.status) == ["finished", "failed", "finished"]
    assert "too large" in result.table.error[1] and "in lanes it raised" in result.table.method[0]
    calm, wild = (
        ox.sweep("spirals", "sgd", {"lr": [0.1, rate, 0.3]}, 30).table for rate in (0.2, 1e30)
    )
    assert list(wild.status) == ["finished", "diverged", "finished"] and np.isnan(
        wild.valid_loss[1]
    )
    assert wild.valid_loss[::2].equals(calm.valid_loss[::2])


@pytest.mark.parametrize(
    ("task", "config", "options", "reason"),
    [
        ("spirals", torch.optim.ASGD, {}, "no rule"),
        ("spirals", ox.SGD(schedule="plateau"), {}, "plateau"),
        ("spirals", "sgd", {"memory_mb": 0.1}, "no room"),
        ("spirals", "sgd", {"accumulate": 2}, "accumulation"),
        ("text-transformer", "adamw", {}, "large enough"),
    ],
)
def test_trials_that_run_alone_say_why(task, config, options, reason):
    result = ox.sweep(task, config, RATES, 2, device="cpu", **options)
    assert all(reason in method for method in result.table.method) and reason in repr(result)
    assert_rows_equal_runs(result)


def test_sobol_fills_the_declared_ranges():
    table = ox.sweep(
        "spirals", "adam", search={"lr": None, "momentum": (0.9, 0.999)}, trials=16, steps=1
    ).table
    for shares in ((np.log10(table.lr) + 6) / 6, (-np.log10(1 - table.momentum) - 1) / 2):
        assert np.histogram(shares, 4, (0, 1))[0].tolist() == [4] * 4


def test_refusals_come_before_any_work(tmp_path):
    for bad, message in (
        ({"grid": {"lr": range(1000), "eps": range(101)}}, "limit is 100,000"),
        ({"grid": {"lr": range(10**12)}}, "limit is 100,000"),
        ({"search": "lr", "trials": 60_000, "seeds": 2}, "limit is 100,000"),
        ({"grid": {"learning_rate": [1]}}, "Did you mean 'lr'"),
        ({"grid": {"lr": [0.1, -1]}}, "lr=-1"),
        ({"grid": {"batch_size": [0]}}, "batch_size=0"),
        ({"search": {"lr": (1, 0.1)}}, "low to high"),
        ({"executor": 4}, "Executor"),
        ({"grid": {"task.width": [4]}}, "no option 'width'"),
        ({"grid": {"groups.head.lr_mult": [4]}}, "no option 'groups.head"),
        ({"grid": {"optimizer": ["adam", "sgd"], "amsgrad": True}}, "SGD has no option"),
        ({"search": "task.hidden"}, "no usual range"),
        ({"steps": 5, "examples": 50}, "not both"),
    ):
        with refuses(message):
            ox.sweep("spirals", "adam", store=tmp_path / "store", **bad)
    assert not list(tmp_path.iterdir())


def steps_taken(call, stop_at=None):
    pieces = []

    def count(more):
        pieces.append(more)
        if len(pieces) == stop_at:
            raise KeyboardInterrupt

    with listening(count):
        return call(), sum(pieces)


def test_a_store_resumes_and_refuses_another_sweep(tmp_path):
    def call(task="spirals", config="adam", steps=10, store=tmp_path):
        return ox.sweep(task, config, RATES, steps, seeds=3, store=store).table

    with pytest.raises(KeyboardInterrupt):
        steps_taken(call, stop_at=25)
    table, left = steps_taken(call)
    assert left == 30 and table.equals(call(store=None)) and steps_taken(call)[1] == 0
    other_loss = ox.task("spirals")
    other_loss.criterion = lambda out, target: 2 * F.cross_entropy(out, target)
    for change, part in (
        ({"task": other_loss}, "initial loss"),
        ({"task": "digits-mlp"}, "data"),
        ({"config": "lion"}, "config"),
        ({"steps": 11}, "steps"),
    ):
        with refuses(f"What differs: .*{part}"):
            call(**change)
    next(tmp_path.glob("trials-*")).write_text("{")
    with pytest.warns(match="damaged"):
        assert call().equals(table)
    (tmp_path / "sweep.json").write_text(json.dumps({"version": 99}))
    with refuses("newer"):
        call()


def test_the_released_store_opens(tmp_path):
    store = shutil.copytree(DATA / "saved/sweep-v1", tmp_path / "store")
    result, taken = steps_taken(
        lambda: ox.sweep(ox.task("spirals", hidden=4), "adam", RATES, 10, store=store)
    )
    assert taken == 0
    assert result.table.valid_loss[2] == pytest.approx(
        result.run(2).advance().evaluate()["loss"], rel=1e-3
    )


def test_only_a_built_in_tasks_data_may_be_rounded_otherwise(tmp_path):
    def sweep(task):
        return steps_taken(lambda: ox.sweep(task, "adam", RATES, 10, store=tmp_path))[1]

    assert sweep(ox.task("spirals")) > 0
    label = json.loads((tmp_path / "sweep.json").read_text())
    label["made_for"]["data"][0] = "as on another CPU"
    (tmp_path / "sweep.json").write_text(json.dumps(label))
    task = ox.task("spirals")
    assert sweep(task) == 0
    with refuses("What differs: data"):
        sweep(ox.Task(task.model, task.train.tensors, task.valid.tensors))
    with refuses("What differs: data, initial loss"):
        sweep(ox.task("spirals", batch_size=16))


def noting_task(log):
    """A task, as if from a notebook, that notes each time that a process unpickles it."""

    def note():
        with open(log, "a") as file:
            print(os.getpid(), file=file)

    class Receipt:
        def __reduce__(self):
            return note, ()

    task = ox.task("spirals")
    task.receipt = Receipt()
    return task


@pytest.mark.parametrize("kind", ["threads", "spawn", "fork"])
def test_executors_give_the_same_table(kind, tmp_path):
    if kind not in ("threads", *multiprocessing.get_all_start_methods()):
        pytest.skip(f"no {kind} here")
    arguments = (noting_task(tmp_path / "log"), "adam", RATES, 10, 6)
    expected = ox.sweep(*arguments, device="cpu").table
    pool = (
        ThreadPoolExecutor(2)
        if kind == "threads"
        else ProcessPoolExecutor(2, multiprocessing.get_context(kind))
    )
    with pool:
        table = ox.sweep(*arguments, pool, device="cpu").table
    pd.testing.assert_frame_equal(table, expected, check_exact=kind != "fork")
    if kind != "threads":
        receipts = (tmp_path / "log").read_text().split()
        assert len(receipts) == len(set(receipts)) <= 2


def test_a_dask_cluster_survives_losing_a_worker(tmp_path):
    import psutil
    from distributed import Client, LocalCluster

    arguments, store = (noting_task(tmp_path / "log"), "adam", RATES, 40, 12), tmp_path / "store"
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, worker_dashboard_address="127.0.0.1:0", **options) as cluster,
        Client(cluster) as client,
    ):
        victim, done_at_death = psutil.Process(next(iter(client.run(os.getpid).values()))), []

        def kill():
            done_at_death.append(len(wait_for(lambda: list(store.glob("trials-*")))))
            victim.kill()

        threading.Thread(target=kill).start()
        table = ox.sweep(*arguments, client, store, device="cpu").table
    assert done_at_death[0] < 12 and not victim.is_running()
    assert table.equals(ox.sweep(*arguments, device="cpu").table)
    receipts = (tmp_path / "log").read_text().split()
    assert len(receipts) == len(set(receipts))
