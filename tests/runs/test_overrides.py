"""Forks that skip, drop, reorder or change the arithmetic, and the tools to look into a step."""

import copy

import numpy as np
import pytest
import torch
from helpers import refuses
from hypothesis import given, settings, strategies as st
from recording.loops import X, Y, alike, loss_fn, mlp, recorded
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import optexplore as ox


def plain():
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(inplace=True), nn.Linear(8, 2))


def new_run(data=(X, Y), model=plain, **options):
    task = ox.Task(model, data, (X, Y), batch_size=16)
    return ox.Run(task, ox.SGD(lr=0.1, momentum=0.9), 12, device="cpu", **options)


@pytest.mark.parametrize("kind", ["tensors", "sampler", "recording"])
def test_skipping_and_dropping_are_what_a_loop_would_do(tmp_path, kind):
    sampler = WeightedRandomSampler(1.0 + Y, 64) if kind == "sampler" else None
    loader = DataLoader(TensorDataset(X, Y), 16, not sampler, sampler)
    if kind == "recording":
        sgd = {"make": lambda model: torch.optim.SGD(model.parameters(), 0.1, 0.9)}
        run = recorded(tmp_path, model=plain(), data=loader, **sgd)[1].replay(plain(), loss_fn)
    else:
        run = new_run(loader).advance()
    dropped, model = run.batch(2).indices[:3], copy.deepcopy(run.fork(at=0).model)
    opt = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    for step in (step for step in range(run.step) if step != 3):
        rows = [row for row in run.batch(step).indices if step < 1 or row not in dropped]
        opt.zero_grad()
        F.cross_entropy(model(X[rows]), Y[rows]).backward()
        opt.step()
    fork = run.fork(at=1, skip=[3], drop=dropped).advance()
    assert alike(fork.model, model) and set(dropped).isdisjoint(fork.batch(2).indices)
    assert torch.equal(fork.batch(2)[0][0], X[fork.batch(2).indices])
    assert fork.batch(0).indices == run.batch(0).indices


CHANGES = [{"skip": 11}, {"drop": [1, 5]}, {"seed": 3}, {"batch_size": 5}, {"lr": 0.05}]
CHANGES += [
    {"precision": "bf16"},
    {"precision": "fp32"},
    {"schedule": ox.Cosine()},
    {"schedule": "constant"},
]


@pytest.fixture(scope="module")
def replayed(tmp_path_factory):
    rows = torch.randint(64, (12, 16), generator=torch.Generator().manual_seed(0))
    past = recorded(tmp_path_factory.mktemp("past"), data=[(X[r], Y[r]) for r in rows])[1]
    return past.replay(mlp(), loss_fn)


@settings(max_examples=15)
@given(
    st.booleans(),
    st.lists(st.tuples(st.integers(0, 3), st.sampled_from(CHANGES)), max_size=3),
    st.integers(0, 12),
)
def test_they_are_replayed_saved_and_written_out(replayed, tmp_path_factory, recording, edits, at):
    run = replayed.fork(at=0) if recording else new_run(model=mlp, snapshot_mb=at)
    for steps, changes in edits:
        run.advance(steps).set(**changes)
    run.advance().save(path := tmp_path_factory.mktemp("run") / "saved")
    script = run.to_script().replace("raise NotImplementedError(", "return given or (")
    exec(script, names := {"given": replayed if recording else run.task})
    loaded = ox.Run.load(path, run.task, device="cpu")
    for twin in (run.fork(at).advance(), loaded.fork(at).advance(), names["run"]):
        assert alike(twin.model, run.model) and twin.exact


def test_a_schedule_that_is_over_already_is_refused():
    run, short = new_run().advance(), ox.Linear(total_steps=5)
    for late in (
        lambda: run.fork(at=8, schedule=short),
        lambda: run.fork(at=8, optimizer=ox.Adam(schedule=short)),
        lambda: run.fork(schedule=ox.Cosine()),
        lambda: ox.Run.from_checkpoint(run.task, ox.SGD(schedule=short), {}, step=8),
    ):
        with refuses(r"counts from step 0.*run\.cooldown"):
            late()
    waiting = run.fork(at=7, schedule=ox.Constant(total_steps=7).then(short)).advance()
    assert np.allclose(waiting.history.lr[7:], np.linspace(0.1, 0, 5))


@pytest.mark.parametrize("kind", ["seed", "calls", "described"])
def test_a_cool_down_is_the_loop_with_its_rates_faded(tmp_path, kind):
    def loop(cool_at=None):
        torch.manual_seed(0)
        model = plain()
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.3}]
        parts = [[group] for group in groups] if kind == "calls" else [groups]
        opts = [torch.optim.SGD(part, 0.1, 0.9) for part in parts]
        shapes = [lambda s: 1 / (1 + s), lambda s: 0.9**s]
        schedulers = list(map(torch.optim.lr_scheduler.LambdaLR, opts, shapes))
        for step in range(12 if cool_at is None else cool_at + 5):
            model.zero_grad()
            F.cross_entropy(model(X), Y).backward()
            for opt, scheduler in zip(opts, schedulers, strict=True):
                opt.step()
                if cool_at is None or step < cool_at:
                    scheduler.step()
                else:
                    for group, rate in zip(opt.param_groups, scheduler.get_last_lr(), strict=True):
                        group["lr"] = rate * (1 - (step + 1 - cool_at) / 4)
        return model

    if kind == "seed":
        torch.manual_seed(0)
        schedule = ox.Piecewise(points=[(step, 1 / (1 + step)) for step in range(12)])
        config = ox.SGD(lr=0.1, momentum=0.9, schedule=schedule, groups=ox.Group("2", lr_mult=3))
        run = ox.Run(ox.Task(plain(), (X, Y), (X, Y), len(X)), config, 12, device="cpu").advance()
    else:
        with ox.record(folder=tmp_path / "past"):
            loop()
        given = (plain(), loss_fn) if kind == "described" else ()
        run = ox.load_recording(tmp_path / "past").replay(*given)
    cooled = run.cooldown(at=4, steps=5).advance()
    assert (cooled.step, cooled.status, run.step) == (9, "finished", 12)
    assert np.allclose(cooled.history.lr[4:], np.linspace(0.02, 0, 5))
    torch.testing.assert_close(cooled.model.state_dict(), loop(cool_at=4).state_dict())
    cooled.save(tmp_path / "saved")
    loaded, script = ox.Run.load(tmp_path / "saved", run.task, device="cpu"), cooled.to_script()
    assert "run.cooldown(steps=5)" in script
    script = script.replace("raise NotImplementedError(", "return given or (")
    exec(script, names := {"given": run.task if kind == "seed" else run})
    for twin in (loaded, loaded.fork(at=2).advance(), names["run"]):
        assert alike(twin.model, cooled.model) and (twin.step, twin.status) == (9, "finished")
    assert cooled.fork(at=2, lr_scale=0.5).steps == 12
    halved = run.fork(at=2, lr_scale=0.5).advance(2).cooldown(steps=3).advance()
    assert np.allclose(halved.history.lr[4:], [0.01, 0.005, 0])
    with refuses("ends with a cool-down" if kind == "seed" else "train="):
        cooled.extend(1) if kind == "seed" else run.cooldown(steps=5)
    if kind == "seed":
        assert run.cooldown(steps=5).advance().history.valid_loss.last_valid_index() == 16
        assert cooled.history.valid_loss[8] == cooled.evaluate()["loss"]


def test_each_change_does_what_it_says(replayed):
    for run in (new_run(DataLoader(TensorDataset(X, Y), 16)).advance(), replayed):
        shuffled, small = run.fork(at=4, seed=1), run.fork(at=4, batch_size=4)
        assert shuffled.batch(5).indices != run.batch(5).indices and len(small.batch(5)[0][0]) == 4
        rates = run.fork(at=4, schedule=ox.Linear()).advance().history.lr
        truth = run.config.replace(schedule=ox.Linear()).rates(12)
        assert np.allclose(rates, [run.config.lr] * 4 + [*truth[4:]])
        assert alike(run.fork(at=4, schedule="constant").advance().model, run.model)
    mixed = new_run(precision="bf16").fork(precision="fp32").advance()
    half = new_run(model=lambda: plain().bfloat16()).advance(3).set(precision="fp32").advance()
    assert alike(mixed.model, new_run().advance().model)
    assert [half.fork(at).model[0].weight.dtype for at in (2, 5)] == [torch.bfloat16, torch.float32]


def test_a_refused_change_leaves_no_trace():
    run = new_run().advance(5)
    bad = {
        "done already": {"skip": 2},
        "no example 64": {"drop": 64},
        "precision": {"precision": "fp8"},
    }
    bad |= {
        "lr": {"drop": 1, "lr": -1},
        "batch_size": {"batch_size": 0},
        "replayed": {"train": (X, Y)},
    }
    for message, changes in bad.items():
        with refuses(message):
            run.fork(**changes) if "train" in changes else run.set(**changes)
    assert not run.edits and alike(run.advance().model, new_run().advance().model)


def test_a_recording_without_indices_finds_them_in_the_data(tmp_path):
    past = recorded(tmp_path)[1]
    blind, told = past.replay(mlp(), loss_fn), past.replay(mlp(), loss_fn, train=(X, Y))
    assert torch.equal(X[told.batch(4).indices], told.batch(4)[0][0])
    with refuses("train=data"):
        blind.fork(drop=3)
    forks = (run.fork(at=2, drop=run.batch(4).indices[0]).advance() for run in (blind, told))
    assert alike(*(fork.model for fork in forks))


@pytest.mark.parametrize("own_loss", [None, loss_fn])
def test_an_inspection_is_plain_torchs_and_leaves_the_run_alone(own_loss):
    task = ox.Task(plain, (X, Y), batch_size=16, loss_fn=own_loss)
    run = ox.Run(task, ox.SGD(lr=0.1), 12, device="cpu").advance()
    seen, model, after = run.inspect(7), run.fork(at=7).model, copy.deepcopy(run.model)
    x, y = X[seen.examples.example.tolist()], Y[seen.examples.example.tolist()]
    model.zero_grad()
    (losses := F.cross_entropy(model(x), y, reduction="none")).mean().backward()
    hidden, layers = model[0](x).detach(), seen.layers.set_index("layer")
    slope, size = (
        torch.cat([t.flatten() for t in pair]).norm().item()
        for pair in ((model[0].weight.grad, model[0].bias.grad), model[0].parameters())
    )
    truth = (
        hidden.mean(),
        hidden.std(correction=0),
        hidden.abs().max(),
        0,
        size,
        slope,
        0.1 * slope / size,
    )
    assert np.allclose(seen.examples.loss, losses.detach()) and seen.loss == run.history.loss[7]
    assert np.allclose(layers.loc["0"][1:].astype(float), truth, rtol=1e-4)
    assert layers.activation_zeros["1"] == (hidden <= 0).float().mean()
    assert (
        seen.non_finite is None
        and alike(run.model, after)
        and seen.plot().data
        and seen._repr_html_()
    )


def test_the_step_at_which_a_run_diverged_can_be_inspected():
    x = X.index_fill(0, torch.tensor([40]), torch.nan)
    run = new_run((x, Y), lambda: plain().insert(1, nn.BatchNorm1d(8))).advance()
    seen = run.inspect(run.diverged_at)
    assert seen.examples.example[seen.examples.loss.isna()].tolist() == [40]
    assert seen.non_finite.phase == "input" and run.status == "diverged"
    assert run.fork(skip=run.diverged_at).advance(2).status == "ready"
