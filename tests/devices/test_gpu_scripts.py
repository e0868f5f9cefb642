"""Recording, replaying, diagnosing and steering a script that trains on a GPU."""

import copy
import json
import os
import pickle
import queue
import subprocess
import sys
import time
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from tasks import X, Y
from torch import nn
from torch.nn import functional as F

import optexplore as ox
from devices.card import CARD, REAL, assert_agree, never_waiting, pretend, weights
from optexplore.recorder.metering import Meter
from optexplore.recording.handover import load_into, rates_of, state_of_run
from optexplore.worker.following import ScriptSession
from optexplore.worker.handle import Worker

pytestmark = pytest.mark.gpu
KIND = torch.device(CARD).type


def network(dropout=0.0):
    return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 2))


def take_step(model, opt, x, y, cast=None, scaler=None):
    opt.zero_grad()
    with torch.autocast(KIND, cast, enabled=cast is not None):
        loss = F.cross_entropy(model(x).float(), y)
    if scaler:
        scaler.scale(loss).backward()
        scaler.step(opt)
        scaler.update()
    else:
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
    return loss.detach()


OPTIMIZERS = {
    "sgd": lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9),
    "fused": lambda model: torch.optim.AdamW(model.parameters(), 0.01, fused=not pretend),
    "ours": lambda model: ox.Lion(lr=0.01).build(model),
}


@pytest.mark.parametrize(
    ("name", "cast"),
    [("sgd", None), ("ours", None), ("fused", torch.bfloat16), ("fused", torch.float16)],
    ids=str,
)
def test_recording_never_waits_and_the_replay_has_the_same_bits(name, cast, tmp_path):
    def script(folder):
        torch.manual_seed(0)
        model, x, y, losses = network(0.3).to(CARD), X.to(CARD), Y.to(CARD), []
        scaler = torch.amp.GradScaler(KIND) if cast == torch.float16 else None
        opt, itself_waits = OPTIMIZERS[name](model), scaler and pretend
        with ox.record(folder=folder, steer=True, every=3) if folder else nullcontext():
            for step in range(9):
                with never_waiting() if step > 1 and not itself_waits else nullcontext():
                    losses.append(take_step(model, opt, x[step:], y[step:], cast, scaler))
        return weights(model), [loss.item() for loss in losses]

    (truth, losses), (recorded, _) = script(None), script(tmp_path)
    past = ox.load_recording(tmp_path)
    assert torch.equal(recorded, truth) and past.events.empty and len(past.layers)
    assert past.history.loss.tolist() == losses
    run = past.replay(device=CARD)
    assert run.exact and not run.tolerance and torch.equal(weights(run.model), truth)
    assert torch.equal(weights(run.fork(at=4).advance().model), truth)
    trainer = run.fork(at=2).timeline.settled()
    with trainer.isolated(), never_waiting() if cast != torch.float16 else nullcontext():
        assert trainer.step(2)["loss"].device.type == KIND


@pytest.mark.parametrize("cast", [None, torch.float16], ids=str)
def test_a_nan_is_warned_of_and_rescued_and_that_replays(cast, tmp_path):
    def script(steps):
        torch.manual_seed(0)
        model, x, y = network().to(CARD), X.to(CARD), Y.to(CARD)
        opt, scaler = OPTIMIZERS["fused"](model), cast and torch.amp.GradScaler(KIND, 256)
        for step in steps:
            take_step(
                model, opt, x * torch.nan if step in (1, 4, 5, 6, 7, 8) else x, y, cast, scaler
            )
        return weights(model)

    with ox.record(folder=tmp_path, rescue=True):
        rescued = script(range(11))
    past = ox.load_recording(tmp_path)
    assert torch.equal(rescued, script([9, 10]))  # it goes back to step 0
    assert past.events.query("kind == 'warning'").step.tolist() == [1]
    assert torch.equal(weights(past.replay(device=CARD).model), rescued)


def test_a_described_loop_is_replayed_inspected_and_diagnosed(tmp_path):
    model, x, y = network(0.5).to(CARD), X.to(CARD), Y.to(CARD)
    opt = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    with ox.record(model, opt, tmp_path) as rec:
        for step, batch in enumerate(rec.batches([(x, y)] * 8)):
            with never_waiting() if step > 1 else nullcontext():
                opt.zero_grad()
                (loss := F.cross_entropy(model(batch[0]), batch[1])).backward()
                rec.log(loss=loss)
                opt.step()
    run = ox.load_recording(tmp_path).replay(network(0.5), device=CARD)
    assert run.exact and torch.equal(weights(run.model), weights(model))
    assert run.inspect(3).loss == run.history.loss[3] and not ox.diagnose(run).notes


def test_a_model_on_two_devices_is_recorded_and_replayed_on_one(tmp_path):
    other = "cuda:1" if torch.cuda.device_count() > 1 and not pretend else "cpu"
    body, head = nn.Linear(4, 8).to(CARD), nn.Linear(8, 3).to(other)
    groups = [
        {"params": body.parameters(), "capturable": not pretend},
        {"params": head.parameters()},
    ]
    opt = torch.optim.Adam(groups, 0.01)
    with ox.record(folder=tmp_path):
        for _ in range(6):
            opt.zero_grad()
            F.cross_entropy(head(body(X.to(CARD)).to(other)), Y.to(other)).backward()
            opt.step()
    past = ox.load_recording(tmp_path)
    assert past.events.empty and past.history.grad_norm.notna().all()
    for device in CARD, "cpu":
        run = past.replay(device=device)
        assert run.exact and run.fork(at=2, lr_scale=0.5).advance().step == 6


def test_a_batch_that_is_still_being_copied_on_a_side_stream(tmp_path):
    model, x, y = network().to(CARD), X.to(CARD), Y.to(CARD)
    opt, side = OPTIMIZERS["sgd"](model), None if pretend else torch.cuda.Stream()
    if side:
        torch.cuda.synchronize()

    def prefetched():
        for _ in range(5):
            batch = torch.zeros_like(x)
            if side:
                side.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(side):
                    torch.cuda._sleep(50_000_000)
                    batch.copy_(x)
            yield batch, y

    with ox.record(folder=tmp_path) as rec:
        for batch, labels in rec.batches(prefetched()):
            if side:
                torch.cuda.current_stream().wait_stream(side)
            else:  # it arrives, and torch counts no write
                pretend.down(batch).copy_(X)
            take_step(model, opt, batch, labels)
    run = ox.load_recording(tmp_path).replay(device=CARD)
    assert run.exact and torch.equal(weights(run.model), weights(model))


class Scored(nn.Module):
    """It gives its own loss, as the models of transformers do."""

    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(1, 4, 2, batch_first=True, dropout=0.5), nn.Linear(4, 2)

    def forward(self, x, y):
        return F.cross_entropy(self.head(self.rnn(x[..., None])[0][:, -1]), y)


@pytest.mark.parametrize("wrapped", [False, True], ids=["dropout in an RNN", "DataParallel"])
def test_awkward_modules_replay_from_the_start(wrapped, tmp_path):
    model = Scored().to(REAL)
    if wrapped and pretend:
        pytest.skip("DataParallel needs CUDA")
    if wrapped:
        model.rnn.dropout, model = 0.0, nn.DataParallel(model)
    opt = OPTIMIZERS["sgd"](model)
    with ox.record(folder=tmp_path):
        for _ in range(6):
            opt.zero_grad()
            model(X.to(REAL), Y.to(REAL)).mean().backward()
            opt.step()
    run = ox.load_recording(tmp_path).replay()
    assert run.exact, run.doubt
    assert_agree(weights(run.model).tolist(), weights(model).tolist())


@pytest.mark.skipif(bool(pretend), reason="only CUDA has graphs")
@pytest.mark.parametrize("watched", [False, True], ids=["record", "watch"])
def test_capturing_a_graph_ends_the_recording_and_not_the_training(watched, tmp_path):
    model, x, y = network().to(CARD), X.to(CARD), Y.to(CARD)
    opt, graph = torch.optim.Adam(model.parameters(), 0.01, capturable=True), torch.cuda.CUDAGraph()
    recorder, side = (
        Meter(opt, tmp_path) if watched else ox.record(folder=tmp_path),
        torch.cuda.Stream(),
    )
    side.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(side):
            first, *_ = [take_step(model, opt, x, y) for _ in range(3)]
        torch.cuda.current_stream().wait_stream(side)
        with pytest.warns(match="CUDA graph"), torch.cuda.graph(graph):
            loss = take_step(model, opt, x, y)
            time.sleep(1)  # so that the writing thread wakes meanwhile
        for _ in range(20):
            graph.replay()
    finally:
        recorder.close()
    assert loss.item() < first.item()


def test_watching_never_waits(tmp_path):
    model, x, y = network().to(CARD), X.to(CARD), Y.to(CARD)
    meter, losses = Meter(opt := OPTIMIZERS["sgd"](model), tmp_path), []
    for step in range(5):
        with never_waiting() if step else nullcontext():
            losses.append(take_step(model, opt, x, y))
            meter.record(losses[-1])
    meter.close()
    assert ox.load_recording(tmp_path).history.loss.tolist() == [each.item() for each in losses]


def with_a_jump_in_its_rate(folder):
    model, x, y = network().to(CARD), X.to(CARD), Y.to(CARD)
    opt = torch.optim.Adam(model.parameters(), 0.02, capturable=not pretend)
    with ox.record(folder=folder):
        for step in range(40):
            opt.param_groups[0]["lr"] = 0.02 if step < 25 else 30.0
            take_step(model, opt, x, y)
    return ox.load_recording(folder)


def test_a_fault_is_confirmed_on_the_card(tmp_path, monkeypatch):
    monkeypatch.setattr("optexplore.diagnosis.diagnose.DEEPEST", 1)
    report = ox.diagnose(with_a_jump_in_its_rate(tmp_path).replay(device=CARD))
    assert (report.findings[0].cause, report.findings[0].confirmed) == ("lr-too-high", True)
    assert not report.notes and next(report.fix.model.parameters()).device.type == KIND


def optexplore(*arguments, **variables):
    command = [sys.executable, "-m", "optexplore", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_a_cards_recording_is_diagnosed_on_a_machine_without_one(tmp_path):
    with_a_jump_in_its_rate(tmp_path)
    done = optexplore("diagnose", tmp_path, "--json", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1 and done.stdout, done.stderr
    finding = json.loads(done.stdout)["findings"][0]
    assert finding["cause"] == "lr-too-high" and "of the rate" in finding["evidence"]


def test_a_cpu_says_that_it_cannot_repeat_a_cards_dropout(tmp_path):
    model = network(0.5).to(CARD)
    opt = OPTIMIZERS["sgd"](model)
    with ox.record(folder=tmp_path):
        for _ in range(6):
            take_step(model, opt, X.to(CARD), Y.to(CARD))
    with pytest.warns(match="another device"):
        assert not ox.load_recording(tmp_path).replay(device="cpu").exact


SCRIPT = """
import sys, torch
from torch import nn
device = torch.device(sys.argv[1])
data = torch.utils.data.TensorDataset(torch.randn(64, 3, 8, 8), torch.randint(4, [64]))
loader = torch.utils.data.DataLoader(data, 16, shuffle=True, pin_memory=device.type == "cuda")
layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Dropout()
model = nn.Sequential(*layers, nn.Linear(288, 4)).to(device, memory_format=torch.channels_last)
opt, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler(device.type)
torch.backends.cudnn.benchmark = True
for x, y in [*loader, *loader]:
    with torch.autocast(device.type):
        scores = model(x.to(device, non_blocking=True))
        loss = nn.functional.cross_entropy(scores, y.to(device, non_blocking=True))
    scaler.scale(loss).backward()
    scaler.step(opt)
    scaler.update()
    opt.zero_grad()
print(loss.item())
"""


def test_an_unchanged_script_is_recorded_by_the_command(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = optexplore("record", "--to", tmp_path / "run", tmp_path / "train.py", REAL)
    assert done.returncode == 0, done.stderr
    past = ox.load_recording(tmp_path / "run")
    assert past.events.empty and past.history.loss.iloc[-1] == float(done.stdout)
    run = past.replay()
    assert run.exact and str(run.device) == REAL, run.doubt


def test_a_worker_steers_a_cell_as_under_explore(tmp_path):
    model, x, y = network().to(CARD), X.to(CARD), Y.to(CARD)
    opt, reports, troubles = OPTIMIZERS["fused"](model), queue.Queue(), []
    worker, deadline = Worker(reports.put, troubles.append, troubles.append), time.time() + 90
    try:
        with ox.record(folder=tmp_path, steer=True) as rec:
            take_step(model, opt, x, y), take_step(model, opt, x, y)
            while not ox.load_recording(tmp_path).steps:
                take_step(model, opt, x, y), time.sleep(0.2)
            worker.open(partial(ScriptSession, [tmp_path], {})).result()
            worker.call(ScriptSession.set, {"lr": 0.002}).result()
            while not ox.load_recording(tmp_path).edits:
                assert time.time() < deadline and not troubles
                take_step(model, opt, x, y), time.sleep(0.2)
        past = ox.load_recording(tmp_path)
        assert past.history.lr.iloc[[0, -1]].tolist() == [0.01, 0.002]
        truth = weights(model)
        take_step(model, opt, x, y)
        state, _ = worker.call(ScriptSession.state_to_load, past.start["origin"]).result()
    finally:
        worker.close()
    load_into(rec.objects, state, rates_of(rec.objects))
    assert_agree(weights(model).tolist(), truth.tolist())
    assert not troubles


@pytest.mark.parametrize("device", [CARD, "cpu"])
def test_a_branch_is_handed_to_a_cell_through_main_memory(device, tmp_path):
    model, x, y = network().to(CARD), X.to(CARD), Y.to(CARD)
    twin = copy.deepcopy(model)
    opt, slower = (
        torch.optim.Adam(each.parameters(), rate, capturable=not pretend)
        for each, rate in ((model, 0.02), (twin, 0.01))
    )
    with ox.record(folder=tmp_path, steer=True) as rec:
        for _ in range(5):
            take_step(model, opt, x, y)
    fork = ox.load_recording(tmp_path).replay(device=device).fork(at=0, lr_scale=0.5).advance()
    state, before = pickle.loads(pickle.dumps(state_of_run(fork))), weights(model)
    moments = [m for each in state.optimizers.values() for m in each.moments.values()]
    assert all(t.is_cpu for t in [*state.tensors.values(), *(m["exp_avg"] for m in moments)])
    undo = load_into(rec.objects, state, rates_of(rec.objects))
    take_step(model, opt, x, y)
    for _ in range(6):
        take_step(twin, slower, x, y)
    assert_agree(weights(model).tolist(), weights(twin).tolist())
    undo()
    assert torch.equal(weights(model), before) and opt.param_groups[0]["capturable"] != bool(
        pretend
    )
    take_step(model, opt, x, y)
