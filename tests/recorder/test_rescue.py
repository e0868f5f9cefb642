"""A rescued script, against a plain loop that is told which batches to leave out."""

import copy
import gc
import math
import weakref

import pytest
import safetensors.torch
import torch
from recording import scripts
from recording.loops import bits
from torch import nn
from torch.nn import functional as F

import optexplore as ox

pytestmark = pytest.mark.usefixtures("many_snapshots")
X = torch.randn(320, 16, 4, generator=torch.Generator().manual_seed(0))
Y = X[..., :1] - X[..., 1:2]


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))


def rescued(folder, script, *given, **options):
    """What a script trains under the rescue, once its replay is known to give the same."""
    with ox.record(folder=folder, rescue=True):
        model = script(*given, **options)
    past = ox.load_recording(folder)
    run = past.replay()
    assert run.exact and past.replayable == [range(past.steps)] and bits(run.model) == bits(model)
    return model, past, run


def said(past):
    return past.events.query("kind == 'rescue'")


class Counting(torch.optim.Optimizer):
    """It counts in its groups and in an attribute, and decays a weight that has no gradient."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05, "step": 0})
        self.calls = 0

    def step(self, closure=None):
        loss = closure() if closure else None
        self.calls += 1
        for group in self.param_groups:
            group["step"] += 1
            for p in group["params"]:
                p.data.mul_(0.99).sub_(p.grad * group["lr"] / (group["step"] + self.calls))
        return loss


OPTIMIZERS = {
    "adam": lambda m: [torch.optim.AdamW(m.parameters(), 0.01)],
    "fused": lambda m: [torch.optim.AdamW(m.parameters(), 0.01, fused=True)],
    "own class": lambda m: [Counting(m.parameters())],
    "ours": lambda m: [ox.Lion(lr=0.01, clip_norm=1.0, ema_decay=0.9).build(m)],
    "lbfgs": lambda m: [torch.optim.LBFGS(m.parameters(), 0.1, max_iter=2)],
    "two": lambda m: [torch.optim.Adam(m[:2].parameters()), torch.optim.SGD(m[3].parameters())],
}


def loop(kind, style, factors, left_out=(), steps=14):
    """The inputs of some steps are multiplied by their `factors`, and the targets too."""
    model, parts = net(), 2 if style == "accumulate" else 1
    opts = OPTIMIZERS[kind](model)
    scaler = torch.amp.GradScaler("cpu", 256, enabled="scaler" in style)
    for step in (step for step in range(steps) if step not in left_out):

        def closure(step=step):
            model.zero_grad()
            for part, (x, y) in enumerate(
                zip(*(t[step].chunk(parts) for t in (X, Y)), strict=True)
            ):
                factor = factors.get(step, 1) if part == parts - 1 else 1
                scaler.scale(loss := F.mse_loss(model(x * factor), y * factor) / parts).backward()
            return loss

        if style == "closure":
            opts[0].step(closure)
            continue
        closure()
        if style == "scaler and clip":
            for opt in opts:
                scaler.unscale_(opt)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for opt in opts:
            scaler.step(opt)
        scaler.update()
    assert scaler.get_scale() in (1, 256)
    return model


@pytest.mark.parametrize(
    ("kind", "style"),
    [
        *(("adam", style) for style in ("accumulate", "closure", "scaler")),
        ("fused", "scaler"),
        ("own class", "closure"),
        ("ours", "plain"),
        ("lbfgs", "closure"),
        ("two", "scaler and clip"),
    ],
)
def test_a_bad_step_leaves_no_trace(tmp_path, kind, style):
    factors = {0: math.nan, 6: 1e4, 11: math.inf}
    model, past, run = rescued(tmp_path, loop, kind, style, factors)
    assert bits(model) == bits(loop(kind, style, {}, left_out=factors))
    for history in past.history, run.history:
        assert history.step[history.skipped > 0].tolist() == [0, 6, 11]
    assert said(past).step.tolist() == [0, 6, 11] and past.history.grad_norm[6] > 1000


def test_a_scaler_that_is_finding_its_scale_is_left_to_it(tmp_path):
    def script():
        opt, scaler = torch.optim.SGD((model := net()).parameters()), torch.amp.GradScaler("cpu")
        for x, y in zip(X[:12], Y, strict=False):
            opt.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = 30 * F.mse_loss(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(opt)
            scaler.update()
        return model

    model, past, _ = rescued(tmp_path, script)
    assert bits(model) == bits(script()) and past.history.skipped.sum() > 3 and said(past).empty


def with_average(change, steps, back=None, left_out=(), rates=lambda step: 0.02):
    """`back` is the step whose state a plain loop keeps, and the one after which it loads that."""
    model = net()
    average, opt = copy.deepcopy(model).requires_grad_(False), torch.optim.Adam(model.parameters())
    for step in range(steps):
        opt.param_groups[0]["lr"] = rates(step)
        if step not in left_out:
            opt.zero_grad()
            F.mse_loss(model(X[step]), change(step, Y[step])).backward()
            if back and step == back[0]:
                kept = copy.deepcopy([each.state_dict() for each in (model, average, opt)])
            opt.step()
        if back and step == back[1]:
            for each, state in zip((model, average, opt), kept, strict=True):
                each.load_state_dict(state)
        with torch.no_grad():
            for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                mean.lerp_(weight, 0.1)
    with_average.last = average
    return model


def test_it_goes_back_in_place_while_the_data_goes_on(tmp_path, capsys):
    def burst(step, y):
        return y + 50 if 60 <= step < 68 else y

    model, past, run = rescued(tmp_path, with_average, burst, 72)
    ours = bits(model, with_average.last)
    back = int(said(past).text.str.extract(r"back to step (\d+)").dropna().iloc[0, 0])
    assert ours == bits(with_average(burst, 72, (back, 64), range(60, 68)), with_average.last)
    out, err = capsys.readouterr()
    assert not out and all(text in err for text in said(past).text) and len(said(past)) == 3

    assert (
        bits(past.replay(seconds=0).model) == bits(run.fork(at=62).advance().model) == bits(model)
    )
    without = run.fork(at=50, rescue=False).advance()
    assert bits(without.model) == bits(with_average(burst, 72)) and not without.frozen
    with pytest.warns(UserWarning, match="rescue=False"):
        run.fork(at=59, lr_scale=0.5).advance(2)
    with pytest.raises(ox.OptexploreError, match="--rescue"):
        run.fork(rescue=True)


def climbing(steps=130):
    torch.manual_seed(0)
    opt = torch.optim.SGD((model := nn.Linear(4, 1)).parameters(), 1.0)
    schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda n: min(1 + n, 200 - n) / 30)
    for step in range(steps):
        opt.zero_grad()
        F.mse_loss(model(X[step]), Y[step] + 0.1 * Y[step + 1]).backward()
        opt.step()
        schedule.step()
    return model


def test_trouble_that_comes_back_cuts_the_rate_on_top_of_the_schedule(tmp_path):
    model, past, run = rescued(tmp_path, climbing)
    assert model.weight[0].tolist() == pytest.approx([1, -1, 0, 0], abs=0.1)
    (cut,) = said(past).step[said(past).text.str.contains("rate is cut")]
    rates = past.history.lr
    assert rates[cut + 1 :].max() < rates[cut] / 3 and rates[129] / rates[110] == pytest.approx(
        71 / 90
    )
    assert bits(run.fork(at=0, rescue=False).advance(60).model) == bits(climbing(60))


def test_a_lasting_change_in_the_data_is_learnt(tmp_path, monkeypatch):
    monkeypatch.undo()
    with ox.record(folder=tmp_path, rescue=True):
        with_average(lambda step, y: y + 6 if step >= 60 else y, 260)
    past = ox.load_recording(tmp_path)
    assert past.history.skipped.sum() == 60 and past.history.loss.tail(10).mean() < 0.5
    assert set(past.history.lr) == {0.02} and "taken to be meant" in said(past).text.iloc[-1]


def test_it_stands_aside_and_keeps_the_last_good_state(tmp_path, monkeypatch):
    monkeypatch.undo()
    with ox.record(folder=tmp_path, rescue=True):
        model = with_average(lambda step, y: y / (step < 60), 140)
    past, good = ox.load_recording(tmp_path), tmp_path / "last-good.safetensors"
    assert sum("stands aside" in text and str(good) in text for text in said(past).text) == 1
    step = int(said(past).text.str.extract(r"that of step (\d+)").dropna().iloc[0, 0])
    saved, truth = safetensors.torch.load_file(good), with_average(lambda _, y: y, step)
    assert len(said(past)) < 8 and bits(*saved.values()) == bits(model)
    assert bits(*model.parameters()) == bits(*truth.parameters())


def test_weights_that_the_script_resets_are_its_own_business(tmp_path):
    def script():
        model = net()
        opt, start = torch.optim.SGD(model.parameters(), 0.1), copy.deepcopy(model.state_dict())
        for step in range(90):
            if step == 70:
                model.load_state_dict(start)
            opt.zero_grad()
            F.mse_loss(model(X[step]), 5 + Y[step]).backward()
            opt.step()
        return model

    model, past, _ = rescued(tmp_path, script)
    assert bits(model) == bits(script()) and past.history.loss[70] > 100 * past.history.loss[69]


def test_a_gan_goes_back_between_its_two_updates(tmp_path):
    def script():
        both = nn.ModuleList([net(), nn.Linear(1, 1)])
        opts = [torch.optim.Adam(each.parameters()) for each in both]
        for step in range(20):
            fake, real = both[0](X[step]), Y[step] / (not 10 <= step < 16)
            opts[1].zero_grad()
            (F.softplus(both[1](fake.detach())) + F.softplus(-both[1](real))).mean().backward()
            opts[1].step()
            opts[0].zero_grad()
            F.softplus(-both[1](fake)).mean().backward()
            opts[0].step()
        return both

    both, past, _ = rescued(tmp_path, script)
    assert all(each.isfinite().all() for each in both.state_dict().values())
    assert past.history.step[past.history.skipped_2 > 0].tolist() == [14]


def test_it_lets_go_of_a_model_that_the_script_has_done_with(tmp_path, monkeypatch):
    monkeypatch.undo()
    with ox.record(folder=tmp_path, rescue=True):
        first = weakref.ref(loop("adam", "plain", {}, steps=3)[0].weight)
        loop("adam", "plain", {}, steps=50)
        gc.collect()
        assert first() is None


def test_it_says_when_it_cannot_act(tmp_path, capsys):
    weight = torch.ones(1, requires_grad=True)
    with ox.record(folder=tmp_path, rescue=True):
        for _ in range(6):
            weight.square().sum().backward()
            weight.data -= 0.1 * weight.grad
            weight.grad = None
    assert capsys.readouterr().err.count("The rescue cannot hold") == 1


def test_it_outlasts_a_full_disk(tmp_path, monkeypatch):
    def script(recorder):
        recorder._out.guard.handle(OSError("No space left on device"))
        return loop("adam", "plain", {6: math.nan})

    with (
        pytest.warns(UserWarning, match="No space"),
        ox.record(folder=tmp_path, rescue=True) as rec,
    ):
        model = script(rec)
    assert bits(model) == bits(loop("adam", "plain", {}, [6]))


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
def test_lightning(tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net()

        def training_step(self, batch, index):
            return F.mse_loss(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    def script(steps):
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
        options = {"gradient_clip_val": 1.0, "accumulate_grad_batches": 2, **quiet}
        batches = [(X[step] / (step != 5), Y[step]) for step in steps]
        loader = torch.utils.data.DataLoader(batches, None)
        lightning.Trainer(max_epochs=1, accelerator="cpu", **options).fit(
            module := Module(), loader
        )
        return module

    assert bits(rescued(tmp_path, script, range(10))[0]) == bits(script([0, 1, 2, 3, 6, 7, 8, 9]))


def test_the_trainer(tmp_path):
    import transformers

    class Spoilt(transformers.Trainer):
        def compute_loss(self, *given, **options):
            return super().compute_loss(*given, **options) / (self.state.global_step != 3)

    def script():
        options = {"max_steps": 6, "eval_strategy": "no", "bf16": False}
        return scripts.under_trainer(None, bool, kind=Spoilt, **options).model

    model, past, run = rescued(tmp_path, script)
    assert all(each.isfinite().all() for each in model.parameters()) and said(
        past
    ).step.tolist() == [3]
    assert bits(run.fork(at=3).model) == bits(run.fork(at=4).model) != bits(model)
