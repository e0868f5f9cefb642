"""What "healthy" and "confirmed" need, and sound trainings that must not be accused."""

import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import optexplore as ox
from optexplore.diagnosis.case import Case
from optexplore.diagnosis.judging import judge_by_measure
from optexplore.diagnosis.toy_task import batches, digits, recorded, small_model
from optexplore.progress import listening


def causes(report):
    return [finding.cause for finding in report.findings]


def regression(x, y):
    model = nn.Sequential(nn.Linear(x.shape[1], 32), nn.ReLU(), nn.Linear(32, 1))
    return ox.Run(ox.Task(model, (x, y), criterion=nn.MSELoss()), ox.Adam(lr=0.01), 200).advance()


def long_tailed():
    x = torch.randn(2000, 4)
    return regression(x, (1.2 * x[:, :1]).exp())


def one_hot():
    kinds = torch.multinomial(0.8 ** torch.arange(30.0), 3000, replacement=True)
    x = F.one_hot(kinds).float()
    x = x[:, x.any(0)]
    return regression((x - x.mean(0)) / x.std(0), (kinds[:, None] % 3).float())


def converged():
    trained = ox.Run(digits(), ox.Adam(lr=0.01), 200).advance().model
    return ox.Run(digits(trained), ox.AdamW(lr=2e-5), 100).advance()


def frozen_backbone():
    model = small_model()
    model[0].requires_grad_(False)
    return ox.Run(digits(model), ox.Adam(lr=0.1), 200).advance()


def cyclic():
    schedule = ox.schedule("torch.CosineAnnealingWarmRestarts", T_0=50)
    return ox.Run(digits(), ox.Adam(lr=0.02, schedule=schedule), 160).advance()


def curriculum():
    def script():
        model = small_model()
        opt = torch.optim.Adam(model.parameters(), 0.01)
        for step, (x, y) in enumerate(batches(240)):
            opt.zero_grad()
            F.cross_entropy(model(x + 0.15 * (step // 60) * torch.randn_like(x)), y).backward()
            opt.step()

    return recorded(script)


def gan(leaks=False):
    def script():
        maker, critic = (
            nn.Linear(2, 2),
            nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 1)),
        )
        makers, critics = (torch.optim.Adam(m.parameters(), 0.01) for m in (maker, critic))
        for _ in range(100):
            F.softplus(-critic(maker(torch.randn(64, 2)))).mean().backward()
            makers.step()
            makers.zero_grad()
            if not leaks:
                critics.zero_grad()
            real, fake = 1 + torch.randn(64, 2), maker(torch.randn(64, 2)).detach()
            (F.softplus(-critic(real)) + F.softplus(critic(fake))).mean().backward()
            critics.step()
            critics.zero_grad()

    return recorded(script)


@pytest.mark.parametrize(
    "make", [long_tailed, one_hot, converged, frozen_backbone, cyclic, curriculum, gan]
)
def test_a_sound_training_is_not_accused(make):
    torch.manual_seed(0)
    report = ox.diagnose(make())
    assert (report.findings, report.notes) == ([], [])
    assert report.verdict == "healthy" or make in (gan, long_tailed)


def test_a_generators_gradient_in_the_critic_is_proved_with_its_line():
    (found,) = ox.diagnose(gan(leaks=True)).findings
    assert (found.cause, found.confirmed, found.file) == ("stale-gradients", True, __file__)
    assert found.code.startswith("(F.softplus(-critic(real))")


def test_a_run_at_chance_is_never_healthy_and_no_cure_of_it_is_confirmed():
    class Blind(nn.Linear):
        def forward(self, x):
            return super().forward(torch.ones_like(x))

    for rate in (0.01, 1.0):
        report = ox.diagnose(ox.Run(digits(Blind(64, 10)), ox.Adam(lr=rate), 100).advance())
        assert report.verdict != "healthy" and not any(f.confirmed for f in report.findings)


def test_a_gradient_of_zero_is_not_a_cut_graph():
    model = small_model()
    nn.init.constant_(model[0].bias, -100)
    model[2].bias = None
    report = ox.diagnose(ox.Run(digits(model), ox.Adam(lr=0.01), 60).advance())
    assert causes(report)[0] == "dead-units" and "no-gradient" in report.no_sign


def test_a_loss_that_is_wrapped_anew_is_a_cut_graph():
    def wrapped(model, batch):
        return torch.tensor(F.cross_entropy(model(batch[0]), batch[1]).item(), requires_grad=True)

    report = ox.diagnose(ox.Run(digits(loss_fn=wrapped), "adam", 10).advance())
    assert causes(report) == ["no-gradient"] and "cut by item" in report.findings[0].evidence


def test_a_cure_must_beat_the_scatter_of_its_controls():
    run = ox.Run(digits(), ox.Adam(lr=0.001), 60).advance()
    for factor, is_cured in (1.035, False), (3, True):
        case = Case(run)
        trial = case.forks.fork(0, "more", factor)
        judge_by_measure(case, trial, case.training_loss, "the loss", 0)
        assert trial.helps and trial.cured == is_cured


def test_two_faults_are_both_named():
    def with_a_gap(x, y):
        x[5, 9] = torch.nan
        return x, y

    def in_order(x, y):
        return DataLoader(TensorDataset(x[y.argsort()], y.sort().values), 32)

    first = ox.Run(digits(spoil=with_a_gap), ox.Adam(lr=1.0), 150).advance()
    second = ox.Run(digits(spoil=in_order), ox.SGD(lr=1e-4), 150).advance()
    assert causes(ox.diagnose(first)) == ["bad-data", "lr-too-high"]
    assert causes(ox.diagnose(second)) == ["unshuffled-data", "lr-too-low"]


def test_a_nan_that_a_scaler_or_a_log_hides_is_a_fault(tmp_path):
    def script():
        model, scaler = small_model(), torch.amp.GradScaler("cpu")
        opt = torch.optim.Adam(model.parameters(), 0.01)
        for step, (x, y) in enumerate(batches(80)):
            opt.zero_grad()
            scaler.scale(F.cross_entropy(model(x / (step != 40)), y)).backward()
            scaler.step(opt)
            scaler.update()

    assert causes(ox.diagnose(recorded(script)))[0] == "bad-data"
    rows = [{"step": n, "loss": 2 / n, "grad_norm": 1.0} for n in range(1, 6)]
    rows += [{"step": n, "loss": 0.0, "grad_norm": float("nan")} for n in range(6, 9)]
    (tmp_path / "trainer_state.json").write_text(json.dumps({"log_history": rows}))
    assert ox.diagnose(ox.load_recording(tmp_path)).verdict == "faulty"


def test_ctrl_c_keeps_what_is_known():
    news = []

    def interrupt(pieces):
        if news:
            raise KeyboardInterrupt

    run = ox.Run(digits(small_model().append(nn.Softmax(1))), ox.Adam(lr=0.01), 60).advance()
    with listening(interrupt):
        report = ox.diagnose(run, progress=news.append)
    assert causes(report) == ["double-softmax"] and report.untried and report.fix is None
    assert news[0].startswith("Found double-softmax")


def test_one_whole_batch_listed_for_each_step_is_not_repeated_data(tmp_path):
    model, batch = small_model(), next(batches(1))
    opt = torch.optim.Adam(model.parameters(), 0.01)
    with ox.record(folder=tmp_path) as rec:
        for x, y in rec.batches([batch] * 30):
            opt.zero_grad()
            F.cross_entropy(model(x), y).backward()
            opt.step()
    assert causes(ox.diagnose(ox.load_recording(tmp_path))) == []


def test_a_loss_that_is_no_mean_is_still_diagnosed():
    x = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
    task = ox.Task(
        lambda: nn.Linear(4, 1), (x, x[:, 0]), criterion=lambda out, y: (out - y).square().mean()
    )
    report = ox.diagnose(ox.Run(task, ox.Adam(lr=0.05), 100).advance())
    assert "broadcast" in report.findings[0].cause
