"""The GPU path: `python -m pytest -m gpu`, which needs no Jupyter or plotting package.

Without a card, `test_rehearsal.py` runs these on a pretend one.
"""

import copy
import multiprocessing
import queue
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest
import torch
from tasks import X, Y, awkward_run, awkward_task
from torch import nn
from torch.nn import functional as F

import optexplore as ox
from devices.card import CARD, REAL, assert_agree, never_waiting, pretend, weights
from optexplore.worker.handle import Worker
from optexplore.worker.session import Session
from optexplore.worker.training import TaskSession

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def full_precision(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.RNN(1, 3, batch_first=True), nn.Linear(3, 2)

    def forward(self, x):
        return self.head(self.rnn(x[..., None])[0][:, -1])


def weighted_task(model=mlp, data=(X, Y)):
    criterion = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 3.0], device="cpu"))
    return ox.Task(model, data, data, batch_size=8, criterion=criterion)


@pytest.mark.parametrize("name", ox.optimizers())
def test_optimizers_agree_with_the_cpu_and_never_wait(name):
    options = {"ns_dtype": "weights"} if name == "muon" else {}
    config = ox.optimizer(name, lr=0.01, clip_norm=1, **options)
    cpu, card = (ox.Run(weighted_task(), config, 40, device=d).advance(8) for d in ("cpu", CARD))
    assert_agree(list(card.history.loss), list(cpu.history.loss))
    with never_waiting():
        losses = [card.timeline.trainer.step(step)["loss"] for step in range(8, 14)]  # a new epoch
    assert_agree([loss.item() for loss in losses], list(cpu.advance(6).history.loss[8:]))


@pytest.mark.parametrize("name", ["digits-cnn", "spirals", "text-transformer"])
def test_built_in_tasks_agree_with_the_cpu_and_repeat(name):
    cpu = ox.Run(name, "sgd", 4, device="cpu").advance()
    card = ox.Run(name, "sgd", 4, device=CARD, deterministic=True).advance()
    assert_agree(card.evaluate()["loss"], cpu.evaluate()["loss"])
    assert torch.equal(weights(card.fork(at=1).advance().model), weights(card.model))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_deterministic_runs_replay_and_resume(precision, tmp_path):
    module = torch.get_device_module(torch.device(CARD))
    state = module.get_rng_state()
    run = awkward_run(device=CARD, deterministic=True, precision=precision, accumulate=2)
    run.advance(15).save(tmp_path / "run")
    run.advance()
    assert run.status == "finished" and torch.equal(module.get_rng_state(), state)
    for twin in (run.fork(at=9), ox.Run.load(tmp_path / "run", awkward_task(), device=CARD)):
        assert torch.equal(weights(twin.advance().model), weights(run.model))
    with pytest.warns(match="bit for bit"):
        on_cpu = ox.Run.load(tmp_path / "run", awkward_task(), device="cpu")
    assert torch.equal(weights(on_cpu.model), weights(run.fork(at=15).model))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_stays_near_full(precision):
    runs = [ox.Run("spirals", "sgd", 10, device=CARD, precision=p) for p in (precision, "fp32")]
    assert_agree(*(list(run.advance().history.loss) for run in runs), rtol=3e-2)


def test_muon_in_bfloat16_stays_near_full():
    configs = [ox.Muon(lr=0.02, ns_dtype=dtype) for dtype in ("bfloat16", "auto", "weights")]
    *coarse, full = (ox.Run("spirals", each, 10, device=CARD).advance() for each in configs)
    for run in coarse:
        assert_agree(list(run.history.loss), list(full.history.loss), rtol=1e-2)


def test_a_compiled_run_agrees_and_rewinds():
    options = {"device": REAL, "deterministic": True}
    runs = [ox.Run(weighted_task(), "lion", 12, compile=c, **options) for c in (True, False)]
    assert_agree(*(list(run.advance().history.loss) for run in runs))
    assert torch.equal(weights(runs[0].fork(at=3).advance().model), weights(runs[0].model))


def test_divergence_is_found_between_reads():
    run = awkward_run(ox.SGD(weight_decay=1), 200, device=CARD).advance(10).set(lr=1e12).advance()
    assert run.status == "diverged" and all(p.isfinite().all() for p in run.model.parameters())


def test_running_out_of_memory_loses_nothing():
    greedy = []

    def loss_fn(model, batch):
        if greedy and pretend:
            raise torch.OutOfMemoryError("the pretend card is full")
        if greedy:
            torch.empty(1 << 42, dtype=torch.uint8, device=CARD)
        return F.cross_entropy(model(batch[0]), batch[1])

    task = ox.Task(mlp, (X, Y), batch_size=8, loss_fn=loss_fn)
    run, calm = (ox.Run(task, "adam", 20, device=CARD, deterministic=True) for _ in range(2))
    run.advance(7)
    greedy.append(True)
    with pytest.raises(ox.OptexploreError, match="ran out of memory"):
        run.advance()
    greedy.clear()
    assert torch.equal(weights(run.advance().model), weights(calm.advance().model))


def allocated():
    if pretend:
        return pretend.counts["bytes"]
    return torch.cuda.memory_stats()["allocated_bytes.all.allocated"]


@pytest.mark.parametrize(("budget", "kept"), [(0, 0), (100, 1)])
def test_a_snapshot_takes_no_room_on_the_card(budget, kept):
    run = ox.Run("digits-mlp", "adamw", 10, device=CARD, snapshot_mb=budget).advance(3)
    del run.timeline.snapshots[1:]
    before = allocated()
    run.timeline.snapshot()
    assert allocated() == before and len(run.timeline.snapshots) == 1 + kept


def probed(source, **options):
    return [
        *ox.sharpness(source, k=2, **options).values,
        ox.spectrum(source, probes=2, **options).largest,
        *ox.landscape(source, size=3, **options).loss.flat,
        ox.landscape(source, "hessian", size=3, **options).loss[1, 1],
        *ox.line(source, source, points=2, **options).loss,
        *ox.lr_find(source, "sgd", seeds=1, steps=20, highest=1e-3, **options).losses[0],
    ]


@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("model", [mlp, Recurrent])
def test_every_probe_agrees_with_the_cpu(model):
    task, seen = weighted_task(model), set()
    task.criterion.register_forward_pre_hook(lambda _, given: seen.add(str(given[0].device)))
    cpu, card = (ox.Run(task, ox.Adam(lr=0.01), 12, device=d).advance() for d in ("cpu", CARD))
    truth, untrained = probed(cpu), probed(task, device="cpu")
    for source, device, expected in (
        (card, None, truth),
        (cpu, CARD, truth),
        (task, CARD, untrained),
    ):
        seen.clear()
        assert_agree(probed(source, device=device), expected, rtol=1e-2)
        assert seen == {CARD}
    assert_agree(probed(card, device="cpu"), truth, rtol=1e-2)
    for probe in (
        lambda run: ox.landscape([run, run.fork(6, lr=0.1).advance()], "balanced", 3).explained,
        lambda run: ox.landscape(run, "pca", 3, metric="accuracy").explained,
        lambda run: ox.sharpness(run, preconditioned=True).values[0],
    ):
        assert_agree(probe(card), probe(cpu), rtol=1e-2)


@pytest.mark.parametrize("default", ["cpu", CARD])
def test_data_on_the_card_and_a_default_device(default, tmp_path):
    model, grid = mlp(), {"lr": [0.01, 0.03, 0.1]}

    def numbers(data, device):
        task = weighted_task(copy.deepcopy(model), data)
        run = ox.Run(task, "adam", 12, device=device).advance()
        run.save(tmp_path / "run")
        run = ox.Run.load(tmp_path / "run", task, device=device)
        swept = ox.sweep(task, "sgd", grid, 5, device=device).table.valid_loss
        built_in = ox.Run("spirals", "lamb", 3, device=device).advance().history.loss
        return [*run.history.loss, *probed(run), *swept, *built_in]

    truth = numbers((X, Y), "cpu")
    with torch.device(default):
        assert_agree(numbers((X.to(CARD), Y.to(CARD)), CARD), truth, rtol=1e-2)


def test_lanes_agree_with_runs():
    grid = {"lr": [0.01, 0.03, 0.1]}
    for task, method in ((weighted_task(), "batched"), (awkward_task(), "dropout in lanes")):
        table = ox.sweep(task, "adamw", grid, 10, device=CARD).table
        runs = [ox.Run(task, ox.AdamW(lr=lr), 10, device=CARD).advance() for lr in table.lr]
        assert all(method in each for each in table.method)
        assert_agree(list(table.valid_loss), [run.evaluate()["loss"] for run in runs])


FORKING = """
import multiprocessing, optexplore as ox
from concurrent.futures import ProcessPoolExecutor
with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
    table = ox.sweep("spirals", "adam", {"lr": [0.01, 0.1]}, 5, executor=pool).table
assert set(table.status) == {"finished"}, table
"""


def test_a_forking_pool_can_use_the_card(monkeypatch):
    subprocess.run([sys.executable, "-c", FORKING], check=True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    with pool, pytest.raises(ox.OptexploreError, match=r"get_context.'spawn'"):
        ox.sweep("spirals", "adam", {"lr": [0.01]}, 5, executor=pool)


def test_the_live_worker_trains_on_the_card():
    reports, troubles, options = queue.Queue(), [], {"steps": 50, "device": REAL}
    worker = Worker(reports.put, troubles.append, troubles.append)
    try:
        worker.open(partial(TaskSession, ox.task("spirals"), ox.Adam(), options, None)).result()
        worker.call(Session.play, True).result()
        while (report := reports.get(timeout=60)).status != "finished":
            assert not troubles
    finally:
        worker.close()
    if pretend:
        assert (report.standing.place, report.step) == ("spirals on CPU", 50)
    else:
        assert torch.cuda.get_device_name() in report.standing.place
        assert "GPU memory" in report.numbers


@pytest.mark.parametrize(
    "config",
    [
        ox.AdamW(lr=0.01, clip_norm=1, schedule=ox.Cosine()),
        ox.Lion(lr=0.01),
        ox.Muon(lr=0.01, ns_dtype="weights"),
    ],
    ids=lambda config: config.name,
)
def test_code_for_torch_alone_trains_as_we_do(config):
    exec(config.to_code(), names := {"__name__": "alone"})
    theirs, x = copy.deepcopy(ours := mlp().to(CARD)), X.to(CARD)
    opt, (plain, scheduler) = config.build(ours, 6), names["make_optimizer"](theirs, 6)
    for _ in range(6):
        for model, each in (ours, opt), (theirs, plain):
            each.zero_grad()
            model(x).square().mean().backward()
            each.step()
        scheduler.step()
    assert_agree(weights(ours).tolist(), weights(theirs).tolist())


def bowl(width):
    """Its curvatures are `width` and 9 `width`, so the best rate is known."""
    x = torch.diag(torch.tensor([1.0, 3.0])) * width**0.5
    model, data = nn.Linear(2, 1, bias=False), (x, torch.zeros(2, 1))
    model.weight.data = 1 / x.diag()[None]
    return ox.Task(model, data, data, batch_size=2, criterion=nn.MSELoss())


def test_a_scaling_study_finds_a_known_power_law():
    study = ox.scaling(bowl, "sgd", {"task.width": [4, 16, 64]}, steps=3, seeds=2, device=CARD)
    assert study.trend.exponent == pytest.approx(-1, abs=0.02)
