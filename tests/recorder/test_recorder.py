"""What is recorded, and what happens to a script when recording goes wrong."""

import copy
import errno
import gc
import io
import shutil
import signal
import tracemalloc
import warnings
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import DATA, refuses, wait_for
from hypothesis import given, strategies as st
from recording.loops import X, Y, adam, alike, batches, loss_fn, mlp, recorded
from torch import nn
from torch.utils import data

import optexplore as ox
from optexplore.recorder.metering import Meter
from optexplore.recorder.pickles import is_left_out
from optexplore.recorder.recorder import Recorder
from optexplore.recording.losses import LossContext
from optexplore.store.writer import BranchWriter


def test_the_numbers_are_the_loops_own(tmp_path):
    model, truth = mlp(), []
    opt = adam(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)
    with ox.record(model, opt, tmp_path, every=4) as rec:
        drawn = rec.batches(list(batches(24)))
        for step in range(12):
            opt.zero_grad()
            losses, before = [], model[0].weight.detach().clone()
            for _ in range(2):
                losses.append(loss_fn(model, next(drawn)))
                losses[-1].backward()
                rec.log(loss=losses[-1], twice=np.float32(2 * step))
            norm = torch.cat([p.grad.flatten() for p in model.parameters()]).norm()
            opt.step()
            ratio = (model[0].weight - before).norm() / before.norm()
            truth.append([sum(losses).item() / 2, 0.01 * 0.9**step, norm.item(), ratio.item()])
            scheduler.step()
            if step == 7:
                rec.log(valid_accuracy=0.5, lr=3)
    past, truth = ox.load_recording(tmp_path), np.array(truth)
    assert np.allclose(past.history[["loss", "lr", "grad_norm"]], truth[:, :3])
    assert past.history.twice.tolist() == list(range(0, 24, 2)) and len(drawn) == 24
    assert past.history[["valid_accuracy", "logged_lr"]].dropna().to_dict("index").keys() == {7}
    first = past.layers.query("layer == '0.weight'")
    assert first.step.tolist() == [0, 3, 7, 9, 11] and np.allclose(
        first.update_ratio, truth[first.step, 3]
    )
    assert past.status == "finished" and "Steps 0 to 12" in past._repr_html_() and past.plot().data


@pytest.mark.parametrize("when", ["before backward", "before step", "after step"])
def test_without_batches_a_number_still_finds_its_step(tmp_path, when):
    model = mlp()
    opt = adam(model)
    with ox.record(model, opt, tmp_path) as rec:
        for step, batch in enumerate(batches(5)):
            opt.zero_grad()
            actions = {"before step": loss_fn(model, batch).backward, "after step": opt.step}
            for moment, action in {"before backward": lambda: None, **actions}.items():
                action()
                rec.log(**{"loss": step} if moment == when else {})
    past = ox.load_recording(tmp_path)
    assert past.history.loss.tolist() == [0, 1, 2, 3, 4] and past.replay().exact


def test_facts(tmp_path):
    model = mlp()
    model.unused, model[0].bias.requires_grad = nn.Parameter(torch.ones(2)), False
    opt = adam(model)
    model[3] = nn.Linear(16, 2)
    with ox.record(model, opt, tmp_path) as rec:
        for step, batch in enumerate(rec.batches(batches(12))):
            loss_fn(model, batch).backward()
            if step == 6:
                opt.state.clear()
            opt.step()
    assert ox.load_recording(tmp_path).facts == {
        "frozen": ["0.bias"],
        "no_gradient": ["unused"],
        "not_in_model": [[2], [2, 16]],
        "not_in_optimizer": ["3.weight", "3.bias"],
        "stale_gradients": [1],
        "state_restarted": [6],
    }


@pytest.mark.parametrize("options", [{}, {"fused": True}])
@pytest.mark.parametrize("to_none", [True, False])
def test_a_scalers_skips_are_counted_and_replayed(tmp_path, options, to_none):
    def half(model, batch):
        with torch.autocast("cpu", torch.float16):
            return loss_fn(model, batch)

    def make():
        return nn.Sequential(nn.BatchNorm1d(6), mlp())

    def train(record):
        torch.manual_seed(0)
        model, skips = make(), 0
        opt = torch.optim.Adam(model.parameters(), 0.01, **options)
        scaler = torch.amp.GradScaler("cpu", 2.0**22, growth_interval=3)
        rec = record(model, opt)
        for batch in rec.batches(batches(30)) if rec else batches(30):
            opt.zero_grad(to_none)
            scale = scaler.get_scale()
            scaler.scale(half(model, batch)).backward()
            scaler.step(opt)
            scaler.update()
            skips += scaler.get_scale() < scale
        return rec and rec.close(), model, skips

    _, model, skips = train(lambda model, opt: ox.record(model, opt, tmp_path))
    past = ox.load_recording(tmp_path)
    assert past.history.skipped.sum() == skips > 4 and not past.facts
    assert past.history.grad_norm[past.history.skipped == 0].max() < 10
    run = past.replay(make(), half)
    assert run.exact and alike(run.model, model) and alike(train(lambda *_: None)[1], model)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_loader_gives_what_it_would_have_and_its_indices_are_kept(tmp_path, options):
    def two_epochs(wrap):
        torch.manual_seed(0)
        loader = data.DataLoader(data.TensorDataset(X, Y), 16, shuffle=True, **options)
        return [batch for _ in range(2) for batch in wrap(loader)], torch.rand(1)

    def learn(batch):
        opt.zero_grad()
        loss_fn(model, batch).backward()
        opt.step()
        return batch

    opt = adam(model := mlp().eval())
    with ox.record(folder=tmp_path):
        ours, after = two_epochs(lambda loader: map(learn, loader))
    theirs, state = two_epochs(iter)
    run = ox.load_recording(tmp_path).replay()
    assert torch.equal(after, state)
    for step, (batch, truth) in enumerate(zip(ours, theirs, strict=True)):
        assert torch.equal(batch[0], truth[0])
        assert torch.equal(X[run.batch(step).indices], truth[0])


def test_a_modules_keywords_may_have_any_name(tmp_path):
    class Distance(nn.Module):
        def forward(self, module, original, work):
            return (module - original).square().mean() * work

    def loss(model, batch):
        return Distance()(module=model(batch[0]), original=batch[0][:, :2], work=2)

    model, past = recorded(tmp_path, 3, loss=loss)
    assert alike(past.replay().model, model)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.LBFGS])
def test_nothing_waits_for_the_garbage_collector(tmp_path, kind):
    def closure():
        (loss := loss_fn(model, (X, Y))).backward()
        return loss

    opt = kind((model := mlp()).parameters(), 0.01)
    gc.disable()
    try:
        with ox.record(folder=tmp_path):
            assert [weakref.ref(opt.step(closure))() for _ in range(2)][-1] is None
        # Python 3.11 can crash if it collects one of several while their object is being freed.
        assert weakref.getweakrefcount(model[0].weight) <= 1
    finally:
        gc.enable()


@pytest.mark.parametrize("cls", [Recorder, Meter, LossContext])
def test_our_own_objects_are_left_out_of_pickles(cls):
    assert is_left_out(object.__new__(cls))  # it goes by their names


def test_sparse_gradients_and_the_model_are_left_as_they_are(tmp_path):
    def train(folder):
        torch.manual_seed(0)
        model = nn.Embedding(4, 3, sparse=True)
        opt = torch.optim.SGD(model.parameters(), 0.1)
        rec = folder and ox.record(model, opt, folder)
        for rows in (rec.batches if rec else iter)(torch.randint(4, (20, 50))):
            opt.zero_grad()
            model(rows).sin().sum().backward()
            opt.step()
        torch.save([model, opt], io.BytesIO())
        return model, rec and rec.close()

    assert alike(train(tmp_path)[0], train(None)[0])


@pytest.mark.parametrize("method", ["frame", "numbers", "tensors", "event", "__init__"])
def test_a_full_disk_is_one_warning(tmp_path, monkeypatch, method):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def train(folder):
        torch.manual_seed(0)
        model = mlp()
        opt = adam(model)
        with ox.record(model, opt, folder, budget_gb=1e-3) as rec:
            for batch in rec.batches(batches(40)):
                opt.zero_grad()
                (loss := loss_fn(model, batch)).backward()
                rec.log(loss=loss)
                opt.step()
        assert not opt._optimizer_step_pre_hooks
        return model

    truth = train(tmp_path / "a")
    monkeypatch.setattr(BranchWriter, method, fail)
    with pytest.warns(match="No space left") as said:
        assert alike(train(tmp_path / "b"), truth)
    with warnings.catch_warnings(action="error"):
        assert len(said) == 1 and alike(train(tmp_path / "b"), truth)


def test_bad_input(tmp_path):
    model = mlp()
    with (
        ox.record(model, adam(model), tmp_path) as rec,
        pytest.warns(match="not one number") as said,
    ):
        with refuses("Another recorder"):
            ox.record(model, adam(model), tmp_path)
        for _ in range(2):
            rec.log(name="text", fine=1, nothing=None)
    assert len(said) == 1 and ox.load_recording(tmp_path).history.empty
    for arguments, message in {
        (adam(model), model, tmp_path): "nn.Module",
        (model, "adam", tmp_path): "needs an optimizer",
        (model, adam(model), tmp_path / "recording.json"): "is a file",
    }.items():
        with refuses(message):
            ox.record(*arguments)
    with refuses("budget_gb"):
        ox.record(model, adam(model), tmp_path, budget_gb=-1)
    with refuses(f"These in it do: {tmp_path.name}|holds no recording"):
        ox.load_recording(tmp_path / "rank-0")
    (tmp_path / "recording.json").write_text('{"format": "optexplore.recording", "version": 3}')
    for attempt in (ox.load_recording, lambda folder: ox.record(model, adam(model), folder)):
        with refuses("newer optexplore"):
            attempt(tmp_path)


@dataclass
class Graph:
    x: torch.Tensor
    y: torch.Tensor


def test_a_batch_of_the_users_own_class(tmp_path):
    def loss(model, graph):
        return loss_fn(model, (graph.x, graph.y))

    model, past = recorded(tmp_path, data=[Graph(*b) for b in batches(20)], loss=loss)
    assert alike(past.replay().model, model)
    with refuses("holds a Graph"):
        past.replay(mlp(), loss)


@pytest.mark.filterwarnings("ignore:.*curves only")
def test_curves_only_with_the_reason(tmp_path):
    cases = {
        "too large": {"model": nn.Sequential(mlp(), nn.Linear(2, 9000)), "budget_gb": 2e-4},
        "batches=False": {"batches": False},
    }
    for index, (reason, options) in enumerate(cases.items()):
        _, past = recorded(tmp_path / str(index), **options)
        assert past.history.loss.notna().sum() == 20 and past.replayable == []
        assert not [*past.path.rglob("*.steps"), *past.path.rglob("*.safetensors")]
        with refuses(reason):
            past.replay(mlp(), loss_fn)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_gives_curves_and_says_so(tmp_path):
    with pytest.warns(match="TorchScript"):
        _, past = recorded(tmp_path, model=torch.jit.script(mlp()))
    assert past.history.loss.count() == 20 and "TorchScript" in past.reason


def test_a_rate_that_a_plateau_chose_is_said_to_be_frozen(tmp_path):
    def before(step, model, opt):
        torch.optim.lr_scheduler.ReduceLROnPlateau(opt).step(1.0)

    assert "ReduceLROnPlateau" in recorded(tmp_path, before=before)[1].events.text.item()


def test_updates_inside_the_backward_pass_are_not_called_skipped(tmp_path):
    opt = adam(model := mlp())
    model[0].weight.register_post_accumulate_grad_hook(lambda _: opt.step())
    with pytest.warns(match="inside the backward pass"), ox.record(folder=tmp_path):
        for batch in batches(4):
            loss_fn(model, batch).backward()
    history = ox.load_recording(tmp_path).history
    assert history.loss.count() == 4 and "skipped" not in history and not history.grad_norm.count()


def test_keeping_to_the_budget_does_not_load_the_curves(tmp_path):
    writer = BranchWriter(tmp_path, 0)
    writer.event({"kind": "start"})
    writer.numbers("numbers", ((step, "seconds", 0.0) for step in range(500_000)))
    tracemalloc.start()
    writer.prune(1000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    writer.lock.close()
    assert peak < writer.path.joinpath("numbers.bin").stat().st_size / 4


def test_fsdp_gives_curves_and_says_so(tmp_path):
    from torch.distributed.fsdp import fully_shard

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.distributed.init_process_group(
            "gloo", f"file://{tmp_path}/store", rank=0, world_size=1
        )
    try:
        with pytest.warns(match="FSDP"):
            _, past = recorded(tmp_path / "run", model=fully_shard(mlp()))
    finally:
        torch.distributed.destroy_process_group()
    assert past.history.loss.notna().sum() == 20 and "FSDP" in past.reason


def test_the_budget_drops_old_steps_and_keeps_those_before_trouble(tmp_path):
    def loss(model, batch):
        return loss_fn(model, batch) + batch[2]

    bumps = {150: 9.0, 420: float("nan")}
    steps = [
        (*batch, bumps.get(step, 0.0), torch.zeros(1000)) for step, batch in enumerate(batches(900))
    ]
    model, past = recorded(tmp_path, loss=loss, data=steps, budget_gb=0.005)
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.*")) <= 5e6
    kept = {step for span in past.replayable for step in span}
    assert {*range(120, 151), *range(390, 421), *range(800, 900)} <= kept and len(kept) < 800
    assert len(past.history) == 900 and "budget" in past.reason
    run = past.replay(mlp(), loss)
    assert run.exact and alike(run.model, model) and run.earliest == past.replayable[-1].start
    assert run.fork(at=140).advance(11).history.loss.iloc[-1] == past.history.loss[150] > 9
    with refuses("nothing was kept"):
        run.fork(at=min(set(range(200, 900)) - kept) + 1)
    with refuses("not kept"):
        run.fork(at=140).advance()
    assert ox.landscape(run, size=5, samples=16, path=True).paths.step.min() == run.earliest


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("whole"), 30, budget_gb=0.001, every=3)[1]


@pytest.mark.filterwarnings("ignore:.*is damaged")
@given(st.data())
def test_a_folder_opens_wherever_its_files_are_cut_off(whole, tmp_path_factory, choices):
    folder = shutil.copytree(whole.path, tmp_path_factory.mktemp("cut"), dirs_exist_ok=True)
    for file in sorted(folder.glob("*/*/*")):
        if file.suffix != ".safetensors" and choices.draw(st.booleans()):
            file.write_bytes(file.read_bytes()[: choices.draw(st.integers(0, file.stat().st_size))])
    past = ox.load_recording(folder)
    known = past.history.loss.dropna()
    assert known.equals(whole.history.loss[known.index]) and len(past.layers) <= len(whole.layers)
    try:
        assert repr(past) and (not past.replayable or past.replay(trust=True).exact)
    except ox.OptexploreError as error:
        assert ".batches is damaged" in str(error)


@pytest.mark.parametrize("suffix", ["steps", "batches", "safetensors"])
@pytest.mark.parametrize("harm", ["zeros", "cut", "gone"])
def test_damage_is_named_and_the_rest_replays(whole, tmp_path, suffix, harm):
    folder = shutil.copytree(whole.path, tmp_path / "copy")
    file = sorted(folder.rglob(f"*.{suffix}"))[1]
    content = file.read_bytes()
    half = len(content) // 2
    file.write_bytes(content[:half] + bytes(len(content) - half if harm == "zeros" else 0))
    if harm == "gone":
        file.unlink()
    with warnings.catch_warnings(record=True, action="always") as said:
        run = (past := ox.load_recording(folder)).replay(trust=True)
    assert run.exact and alike(run.model, whole.replay().model)
    assert "damaged" in f"{past.reason} {[str(each.message) for each in said]}".lower()


def test_a_restart_continues_the_folder_and_overwrites_nothing(tmp_path):
    first, _ = recorded(tmp_path, 12)
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    second, past = recorded(tmp_path, 8, model=copy.deepcopy(first))
    assert all(file.read_bytes() == content for file, content in before.items())
    assert past.history.step.tolist() == list(range(20)) and past.facts == {"state_restarted": [12]}
    run = past.replay(mlp(), loss_fn)
    assert run.exact and alike(run.model, second) and alike(run.fork(at=5).advance().model, second)
    assert alike(run.fork(at=5, later_edits=False).advance().model, second)
    run.save(tmp_path / "saved")
    assert alike(ox.Run.load(tmp_path / "saved", run.task).fork(at=3).advance().model, second)


def test_it_can_be_read_while_the_script_is_busy_with_something_else(tmp_path):
    def before(step, model, opt):
        if step == 5:
            wait_for(lambda: ox.load_recording(tmp_path).steps == 5)
            past = ox.load_recording(tmp_path)
            run = past.replay(model, loss_fn)
            assert past.status == "recording" and run.exact and alike(run.model, model)

    model, past = recorded(tmp_path, before=before)
    assert alike(past.replay(mlp(), loss_fn).model, model)


@pytest.mark.filterwarnings("ignore:.*not exact")  # another CPU rounds otherwise
def test_the_sample_of_version_2_opens():
    past = ox.load_recording(DATA / "saved/recording-v2")
    assert past.steps == 8 and len(past.index.checkpoints) == 2
    for run in past.replay(trust=True), past.replay(mlp(), loss_fn):
        assert np.allclose(run.fork(at=0).advance().history.loss, past.history.loss)


def test_the_sample_of_version_1_opens():
    past = ox.load_recording(DATA / "saved/recording-v1")
    with warnings.catch_warnings(action="ignore"):  # another CPU rounds otherwise
        run = past.replay(mlp(), loss_fn)
        assert past.steps == 8 and np.allclose(
            run.fork(at=0).advance().history.loss, past.history.loss
        )
        saved = ox.Run.load(DATA / "saved/run-v4.oxrun", run.task)
    assert [str(edit) for edit in saved.edits] == ["the script restarted", "lr=0.005"]
    assert np.allclose(saved.advance().history.lr, [0.01] * 6 + [0.005] * 2)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_is_never_lost_and_what_came_before_replays(tmp_path):
    def train(delay):
        gc.collect()  # since the callbacks of other libraries could lose it
        signal.setitimer(signal.ITIMER_REAL, delay)
        for batch in batches(5000):
            opt.zero_grad()
            loss_fn(model, batch).backward()
            opt.step()

    usual, call = signal.signal(signal.SIGALRM, signal.default_int_handler), nn.Module.__call__
    callbacks, gc.callbacks[:] = gc.callbacks[:], []  # hypothesis has one, which could lose it too
    try:
        for index, delay in enumerate(np.linspace(0.1, 0.15, 15)):
            opt = adam(model := mlp())
            with pytest.raises(KeyboardInterrupt), ox.record(folder=tmp_path / str(index)):
                train(delay)
            assert nn.Module.__call__ is call and not torch.overrides.has_torch_function([X])
            past = ox.load_recording(tmp_path / str(index))
            assert past.status == "stopped" and sum(map(len, past.replayable)) >= past.steps - 1
            assert past.steps < 2 or past.replay().exact
    finally:
        signal.signal(signal.SIGALRM, usual)
        gc.callbacks[:] = callbacks


def test_ctrl_c_inside_torchs_dispatch_leaves_no_mode_on(tmp_path):
    with ox.record(folder=tmp_path):
        (interrupted := torch.overrides._pop_mode_temporarily()).__enter__()
    del interrupted  # as when its traceback is dropped
    assert not torch.overrides.has_torch_function([X])
