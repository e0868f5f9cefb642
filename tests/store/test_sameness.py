"""Stores and saved runs: noticing another task, refusing damage, and opening older files."""

import json
import os
import random
import shutil
import subprocess
import sys
import warnings

import pytest
import torch
import tqdm.auto
from browser.lab import wait_for
from helpers import DATA, refuses, weights
from real_tasks import X, Y, classifier, flat, macro_f1, once_wrong, run_of
from tasks import awkward_task
from torch import nn

import optexplore as ox
from optexplore.files import atomic_write
from optexplore.progress import listening
from store.test_run_files import events_of, rewritten

RATES = {"lr": [0.01, 0.1, 0.3]}
OLD = DATA / "saved/corrected-v1"


def my_optimizer(memory=0.9):
    class Mine(ox.OptimizerConfig):
        def rule(xp, h, t, w, g, mean=0.0):
            mean = memory * mean + g
            return w - h.lr * mean, {"mean": mean}

    return Mine(lr=0.1)


def task_with(dropout=0.1, frozen=False, metric=macro_f1, criterion=None):
    model = classifier(dropout)
    model[0].requires_grad_(not frozen)
    return ox.Task(model, (X, Y), (X, Y), 8, criterion, metrics={"f1": metric})


EDITS = {
    "dropout": ({"dropout": 0.2}, 0.9),
    "frozen": ({"frozen": True}, 0.9),
    "metric": ({"metric": lambda out, y: macro_f1(out, y) ** 2}, 0.9),
    "loss": ({"criterion": nn.CrossEntropyLoss(label_smoothing=1e-4)}, 0.9),
    "rule": ({}, 0.91),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_noticed_by_a_store_and_by_a_saved_run(name, tmp_path):
    def sweep(edit, memory, grid=RATES):
        return ox.sweep(
            task_with(**edit), my_optimizer(memory), grid, 8, store=tmp_path / "s", device="cpu"
        )

    def load(edit, memory):
        return ox.Run.load(tmp_path / "run", task_with(**edit), my_optimizer(memory), "cpu")

    with warnings.catch_warnings(action="error"):
        sweep({}, 0.9).run().advance().save(tmp_path / "run")
        assert len(sweep({}, 0.9, {"lr": [0.1, 0.2]}).table) == 2 and load({}, 0.9).exact
    for grid in (RATES, {"lr": [0.01]}):
        with refuses("made for another sweep"):
            sweep(*EDITS[name], grid)
    with pytest.warns(
        match="cannot be compared" if name == "metric" else "saved with another loss"
    ):
        assert load(*EDITS[name]).exact == (name == "metric")


SCRIPT = """
calls, SETTINGS = [], {"late": 0.5}
rows = [(X[n % len(X)] + n / 2000, Y[n % len(X)]) for n in range(200)]

def share(t):
    return 1.0 if t < 20 else SETTINGS["late"]

class Mine(ox.OptimizerConfig):
    def rule(xp, h, t, w, g):
        return w - h.lr * share(t) * g, {}

class Outside(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr, "count": 0})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            group["count"] += 1
            for p in group["params"]:
                p -= group["lr"] * p.grad / (1 if group["count"] < 22 else 3)
        return loss

class Net(nn.Linear):
    count = 0

    def forward(self, x):
        calls.append(len(x))
        self.count += self.training
        return super().forward(x) * self.scale

    @property
    def scale(self):
        return 1 if self.count < 21 else 2

task = ox.Task(lambda: Net(4, 3), rows, (X, Y), 8)
"""


@pytest.mark.parametrize(
    ("optimizer", "old", "new"),
    [
        ("Mine", "t < 20", "t < 15"),
        ("Mine", "0.5", "0.25"),
        ("Outside", "else 3", "else 4"),
        ("Outside", "else 2", "else 5"),
        ("Mine", "task = ", "rows[77] = (rows[77][0] * 50, rows[77][1])\ntask = "),
    ],
)
def test_a_store_is_never_stale_and_never_needlessly_so(optimizer, old, new, tmp_path):
    def sweep(script, store=tmp_path):
        exec(script, scope := {"ox": ox, "torch": torch, "nn": nn, "X": X, "Y": Y})
        scope["calls"].extend(range(len(list(tmp_path.iterdir()))))  # as if it had been used
        with listening((ticks := []).append):
            result = ox.sweep(scope["task"], scope[optimizer], {"lr": 0.1}, 25, store=store)
        return result.table.valid_loss[0], len(ticks)

    first, _ = sweep(SCRIPT)
    assert sweep("# A comment changes nothing.\n" + SCRIPT) == (first, 0)
    with pytest.warns(match="code or the data has changed"):
        edited, _ = sweep(SCRIPT.replace(old, new))
    assert first != edited == sweep(SCRIPT.replace(old, new), store=None)[0]
    assert sweep(SCRIPT) == (first, 0)


def test_a_task_that_cannot_be_repeated_reuses_nothing(tmp_path):
    def criterion(outputs, targets):
        scale = random.SystemRandom().uniform(1, 2) if outputs.requires_grad else 1
        return scale * nn.functional.cross_entropy(outputs, targets)

    arguments = task_with(criterion=criterion), "sgd", {"lr": 0.1}, 4
    first = ox.sweep(*arguments, store=tmp_path).table.train_loss[0]
    with pytest.warns(match="does not repeat itself"):
        assert ox.sweep(*arguments, store=tmp_path).table.train_loss[0] != first


def test_a_store_sees_tensors_that_were_changed_in_place(tmp_path):
    task = ox.Task(nn.Linear(4, 3), (inputs := X.clone(), Y), (X, Y), 1)
    ox.sweep(task, "sgd", steps=4, store=tmp_path).run().advance()
    inputs[-1] += 1
    with refuses("What differs: data"):
        ox.sweep(task, "sgd", steps=4, store=tmp_path)


def test_a_resumed_dashboard_shows_that_its_task_has_changed(dashboard, tmp_path):
    ox.Run(task_with(), "sgd", 9, device="cpu").advance(5).save(tmp_path / "run")
    shutil.unpack_archive(tmp_path / "run", tmp_path, "zip")
    live = dashboard(task_with(dropout=0.5), "sgd", start=False, device="cpu")
    live.resume(tmp_path)
    wait_for(lambda: "saved with another loss" in live.warnings.value)


def test_sweeps_that_overlap_in_time_keep_all_their_trials(tmp_path):
    def sweep(*rates):
        return ox.sweep("spirals", "adam", {"lr": rates}, 5, store=tmp_path, device="cpu")

    others = iter([lambda: sweep(0.01, 0.04, 0.05)])
    with listening(lambda _: next(others, bool)()):  # it runs whole during the first one's step
        sweep(0.01, 0.02, 0.03)
    with listening((ticks := []).append):
        sweep(0.01, 0.02, 0.03, 0.04, 0.05)
    assert not ticks


def test_a_trial_that_ran_out_of_memory_is_tried_again(tmp_path):
    def criterion(outputs, targets):
        if crowded and outputs.requires_grad:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return nn.functional.cross_entropy(outputs, targets)

    for crowded, status in ((True, "failed"), (False, "finished")):
        table = ox.sweep(task_with(criterion=criterion), "sgd", RATES, 4, store=tmp_path).table
        assert set(table.status) == {status}, crowded


def test_an_adaptive_cluster_with_no_workers_yet():
    from distributed import Client, LocalCluster

    options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with (
        LocalCluster(n_workers=0, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        cluster.adapt(minimum=0, maximum=1, interval="100ms")
        table = ox.sweep("spirals", "adam", RATES, 3, executor=client, device="cpu").table
    assert table.equals(ox.sweep("spirals", "adam", RATES, 3, device="cpu").table)


def test_every_missing_or_impossible_field_of_a_run_is_damage(tmp_path):
    path, task = tmp_path / "run", task_with()
    ox.Run(task, "adam", 5, device="cpu").advance(2).set(lr=0.1).advance(2).save(path)
    record, *_, edit, _ = events_of(path)
    without = [
        {part: {k: v for k, v in record[part].items() if k != key}}
        for part, keys in {
            "task": ["name", "data"],
            "setup": record["setup"].keys(),
            "optimizer": ["name"],
        }.items()
        for key in keys
    ]
    impossible = [
        *({"ends": ends} for ends in ([], [3], [5, 4])),
        *({"applied": count} for count in (-1, 0, 2)),
        *({"edits": [bad]} for bad in ({}, {**edit, "step": -1}, {**edit, "changes": {"lr": -1}})),
        *({"setup": {**record["setup"], key: -1}} for key in ("seed", "accumulate", "precision")),
        *({"step": 20}, {"step": 5}, {"step": 3}, {"diverged_at": 1}),
        {"task": {**record["task"], "shapes": {"0.weight": [1]}}},
    ]
    for change in without + impossible:
        with refuses("is damaged"):
            ox.Run.load(rewritten(path, **change), task)


def test_a_stores_missing_or_impossible_fields(tmp_path):
    def sweep():
        return ox.sweep(task_with(), "sgd", RATES, 4, store=tmp_path, device="cpu").table

    table = sweep()
    for change in ({"curves": {}}, {"curves": {"loss": [], "f1": []}}, {"status": "lost"}):
        file = max(tmp_path.glob("trials-*"), key=lambda file: file.stat().st_mtime_ns)
        file.write_text(
            json.dumps({k: v | change for k, v in json.loads(file.read_text()).items()})
        )
        with pytest.warns(match="is damaged"):
            assert sweep().equals(table)
        file.unlink()
    label = json.loads((tmp_path / "sweep.json").read_text())
    for change in ({"made_for": {}}, {"version": 0}, {"format": "other"}):
        (tmp_path / "sweep.json").write_text(json.dumps(label | change))
        with refuses("is damaged"):
            sweep()


@pytest.mark.filterwarnings("ignore:.*bit for bit")
@pytest.mark.parametrize("name", once_wrong())
def test_an_old_run_that_was_wrong_opens_and_says_so(name):
    task, _ = once_wrong()[name]
    with pytest.warns(match="corrects|did not treat the tied"):
        run = ox.Run.load(OLD / f"{name}.oxrun", task, device="cpu")
    assert (run.step, len(run.history)) == (6, 6)
    before = flat(run.model)
    assert run.extend(2).advance().status == "finished" and not torch.equal(flat(run.model), before)


@pytest.mark.filterwarnings("error:.*(not exact|compared)", "ignore:.*bit for bit")
def test_a_seed_means_what_it_did():
    run = ox.Run.load(DATA / "saved/awkward-v1.oxrun", awkward_task(), device="cpu")
    again = run.fork(at=0).advance()
    assert again.history.loss.tolist() == pytest.approx(run.history.loss.tolist(), rel=1e-3)


def test_an_old_store_that_was_wrong_is_run_again_and_kept(tmp_path):
    store = shutil.copytree(OLD / "metric-store", tmp_path / "store")
    arguments = once_wrong()["metric"][0], "sgd", RATES, 6
    with pytest.warns(match="corrects a wrong result"):
        table = ox.sweep(*arguments, store=store, device="cpu").table
    assert table.equals(ox.sweep(*arguments, device="cpu").table)
    assert list(store.glob("superseded/trials-*"))


@pytest.mark.filterwarnings("error:.*(not exact|repeat)", "ignore:.*bit for bit")
def test_the_samples_of_version_2_open(tmp_path):
    task = task_with(frozen=True)
    run = ox.Run.load(DATA / "saved/run-v2.oxrun", task, device="cpu")
    torch.testing.assert_close(weights(run.model), weights(run_of(task, 6).model))
    assert not run.setup.packed
    opt = run.config.build(task.make_model(0))
    opt.load_state_dict(torch.load(DATA / "saved/optimizer-v2.pt", weights_only=True))
    assert opt.steps_taken == 6
    store = shutil.copytree(DATA / "saved/sweep-v2", tmp_path / "store")
    ox.sweep(task, "sgd", RATES, 6, store=store, device="cpu")
    assert len(list(store.glob("trials-*"))) == 1


@pytest.mark.filterwarnings("error")
def test_the_sample_store_of_version_3_opens(tmp_path):
    store = shutil.copytree(DATA / "saved/sweep-v3", tmp_path / "store")
    ox.sweep("spirals", "sgd", {"task.hidden": 4, **RATES}, examples=640, store=store)
    assert len(list(store.rglob("trials-*"))) == 1


@pytest.mark.filterwarnings("error")
def test_an_old_store_whose_rates_amplify_rounding_opens_whole(tmp_path):
    def sweep():
        return ox.sweep("spirals", "adam", {"lr": [0.3, 0.4, 0.5]}, 150, store=tmp_path).table

    table, file = sweep(), next(tmp_path.glob("trials-*"))
    file.write_text(file.read_text().replace('"stamp"', '"unknown"'))  # as version 2 wrote it
    assert sweep().equals(table) and '"stamp"' in file.read_text()


def test_a_killed_writers_draft_is_cleared_and_a_living_ones_is_not(tmp_path):
    code = "import os, sys\nfrom optexplore.files import atomic_write\n"
    code += "with atomic_write(sys.argv[1]): os._exit(9)"
    subprocess.run([sys.executable, "-c", code, tmp_path / "killed"])
    assert len(list(tmp_path.glob(".*.part"))) == 1
    with atomic_write(tmp_path / "slow") as file:
        with atomic_write(tmp_path / "quick"):
            pass
        file.write(b"whole")
    assert sorted(os.listdir(tmp_path)) == ["quick", "slow"]


def test_tqdm_disable_is_honoured(monkeypatch, capsys):
    real = tqdm.auto.tqdm
    monkeypatch.setattr(tqdm.auto, "tqdm", lambda **options: real(**options | {"delay": 0}))

    def printed():
        run = run_of(task_with(), 3)
        ox.sweep("spirals", steps=1), ox.landscape(run, size=3), ox.lr_find(run, steps=20)
        return capsys.readouterr().err

    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    shown = printed()
    assert all(label in shown for label in ("steps", "Sweep", "Landscape", "learning rate"))
    monkeypatch.setenv("TQDM_DISABLE", "1")
    assert not printed()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: run_of(ox.task("spirals"), 1, lr=1e39), "too large for the weights"),
        (
            lambda: ox.Run("spirals", ox.SGD(weight_decay=1e39)).advance(),
            "too large for the weights",
        ),
        (lambda: ox.landscape("spirals", span=1e300), "span=1e.300"),
        (lambda: ox.landscape("spirals", centre=(1e300, 0)), "limit"),
        (lambda: ox.task("spirals", batch_size=10**20), "batch_size=.* over the limit"),
        (lambda: ox.sweep("spirals", grid={"batch_size": [10**20]}), "over the limit"),
        (lambda: ox.Run("spirals", accumulate=10**20), "over the limit"),
        (lambda: ox.sharpness("spirals", samples=10**5000), "over the limit"),
        (lambda: ox.lr_find("spirals", highest=1e300), "highest"),
    ],
)
def test_huge_numbers_are_named(call, message):
    with refuses(message):
        call()
