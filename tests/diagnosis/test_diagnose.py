"""The diagnosis as a whole. Each cause is planted and caught in its own notebook."""

import copy
import json
import time
import weakref

import numpy as np
import pytest
import torch
from helpers import refuses, weights
from hypothesis import given, strategies as st
from recording.loops import alike, loss_fn, recorded
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import optexplore as ox
from optexplore.diagnosis.case import Case
from optexplore.diagnosis.causes.data import bad_data, screen
from optexplore.diagnosis.experiments import Forks
from optexplore.diagnosis.toy_task import digits, small_model
from optexplore.progress import Cancelled, listening
from optexplore.runs.spikes import spikes
from optexplore.worker.training import TaskSession


def spoilt(x, y):
    x[900] = -999
    return x, y


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, 0.9)


def causes(report):
    return [finding.cause for finding in report.findings]


@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_large_models_forks_are_released_and_come_back_the_same(
    is_recorded, tmp_path, monkeypatch
):
    if is_recorded:
        run = recorded(tmp_path, make=sgd)[1].replay()
    else:
        run = ox.Run(digits(), ox.Adam(lr=0.01), 12, device="cpu").advance()

    def experiments():
        forks = Forks(run)
        made = [forks.fork(3, "a", 0.5), forks.variant(5, "b", alter=halve), forks.fork(0, "c", 2)]
        for each in made:
            forks.train(each)
        models = [weakref.ref(each.model) for each in forks.controls(made[0], 10)]
        forks.forget()
        forks.make_room()
        return [each.run for each in made], sum(model() is not None for model in models)

    def halve(trainer):
        next(trainer.model.parameters()).data.mul_(0.5)

    usual, alive = experiments()
    monkeypatch.setattr("optexplore.diagnosis.experiments.LARGE", 0)
    released, left = experiments()
    assert (alive, left) == (2, 0)
    for ours, theirs in zip(released, usual, strict=True):
        assert torch.equal(weights(ours.model), weights(theirs.model)) and ours.exact
        assert ours.config == theirs.config and ours.history.equals(theirs.history)


def test_a_recorded_script_is_diagnosed_down_to_its_corrupt_row(tmp_path):
    loader = DataLoader(TensorDataset(*digits(spoil=spoilt).train.tensors), 16, shuffle=True)
    _, past = recorded(tmp_path, make=sgd, model=small_model(), data=loader)
    run = past.replay(small_model(), loss_fn)
    before, history, state = copy.deepcopy(run.model), run.history, torch.get_rng_state()
    seen = ox.diagnose(past, replay=False).findings[0]
    proved = (report := ox.diagnose(run)).findings[0]
    for finding in (seen, proved):
        assert (finding.cause, finding.examples) == ("bad-data", [900])
        assert 900 in run.batch(finding.step).indices and finding.plot().data
    assert proved.confirmed and not seen.confirmed and seen.fix is None
    assert (
        report.fix.history.loss.max() < 3 < run.history.loss.max() and len(report.plot().data) > 2
    )
    assert alike(run.model, before) and run.history.equals(history) and not run.edits
    assert torch.equal(torch.get_rng_state(), state) and "Example 900" in report._repr_html_()


def test_a_layer_that_is_handed_infinite_data_is_not_blamed_for_the_nan():
    def model():
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.Linear(16, 10))

    x, y = (each.clone() for each in digits().train.tensors)
    x[900, 9] = torch.inf
    run = ox.Run(ox.Task(model, (x.view(-1, 8, 8), y)), ox.SGD(lr=0.1), 100).advance()
    assert [(f.cause, f.examples) for f in ox.diagnose(run).findings] == [("bad-data", [900])]


@pytest.mark.parametrize("size", [2, 64])
def test_a_healthy_run_has_no_findings_however_noisy(size):
    report = ox.diagnose(ox.Run(digits(batch_size=size), ox.Adam(lr=0.005), 300).advance())
    assert (report.verdict, report.findings, report.notes) == ("healthy", [], [])


def test_a_trouble_that_no_change_cures_is_unknown():
    class Sabotaged(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = small_model()
            self.register_buffer("age", torch.zeros(()))

        def forward(self, x):
            self.age += self.training and torch.is_grad_enabled()
            return self.net(x) + (self.age > 60) * 50 * torch.randn(len(x), 10)

    report = ox.diagnose(ox.Run(digits(Sabotaged), ox.Adam(lr=0.01), 90).advance())
    assert causes(report) == ["unknown"] and "lr-too-high" in report.ruled_out


def test_it_keeps_to_its_time_and_can_be_interrupted():
    def slow(model, batch):
        time.sleep(pause)
        return loss_fn(model, batch)

    pause, ticks = 0, iter(range(20))
    run = ox.Run(digits(loss_fn=slow), ox.SGD(lr=1e-4), 200).advance()
    pause = 0.01
    hurried = ox.diagnose(run, seconds=0.2)
    assert "lr-too-low" in hurried.untried and hurried.verdict == "undecided"

    def impatient(pieces):
        if next(ticks, None) is None:
            raise Cancelled

    with pytest.raises(Cancelled), listening(impatient):
        ox.diagnose(run)
    assert run.step == 200 and run.status == "finished"
    with refuses("needs a Run"):
        ox.diagnose("runs/first")


@pytest.mark.parametrize(
    ("losses", "found"),
    [([1, 4, 9, 14, 15, 20, 29], ["lr-too-high"]), ([2, 1, 0.5, 0.3, 0.2, 0.25, 0.2], [])],
)
def test_an_imported_log_gets_what_its_curve_shows(tmp_path, losses, found):
    rows = [{"step": 10 * n, "loss": x, "learning_rate": 0.005} for n, x in enumerate(losses, 1)]
    (tmp_path / "trainer_state.json").write_text(json.dumps({"log_history": rows}))
    report = ox.diagnose(ox.load_recording(tmp_path))
    assert causes(report) == found and not any(each.confirmed for each in report.findings)
    assert report.verdict == ("faulty" if found else "undecided")


def test_runs_with_little_to_go_on():
    assert "too few" in repr(ox.diagnose(ox.Run("spirals")))
    first = ox.Run(
        digits(spoil=lambda x, y: (x.index_fill(0, torch.tensor([0]), torch.nan)[:9], y[:9]))
    ).advance()
    assert first.diverged_at == 0 and ox.diagnose(first).findings[0].examples == [0]


@given(st.floats(1e-6, 1e6), st.integers(100, 900), st.integers(0, 99))
def test_signs_do_not_depend_on_units(unit, place, seed):
    noise = np.random.default_rng(seed).normal(size=1000)
    losses = (2 * np.exp(-np.arange(1000) / 100) + 0.3) * np.exp(0.1 * noise)
    table = torch.tensor(noise).view(-1, 1) * unit
    assert spikes(losses * unit) == [] and screen([(table, range(1000))], 9) == []
    losses[place], table[place] = 9, 500 * unit
    assert [spike.peak for spike in spikes(losses * unit)] == [place]
    assert [odd.example for odd in screen([(table, range(1000))], 9)] == [place]


def test_a_session_takes_the_cure_as_a_branch_and_can_cancel():
    session = TaskSession(digits(spoil=spoilt), ox.SGD(lr=0.1, momentum=0.9), {"steps": 80}, None)
    session.look(None, 15, "examples")
    session.advance(None, bool)
    session.diagnose()
    session.cancel()
    assert "cancelled" in str(session.report().side.layout) and not session.report().cure
    session.diagnose()
    list(session.next_job())
    assert "Example 900" in session.report().diagnosis and session.report().side.traces
    session.take_cure()
    session.advance(1)
    assert session.names()[1].startswith("SGD without example 900")
    assert "run.set(drop=[900])" in session.script()


def test_an_example_of_nothing_but_padding_is_proved():
    class Pooled(nn.Embedding):
        def forward(self, tokens):
            real = (tokens > 0)[..., None]
            return (super().forward(tokens) * real).sum(1) / real.sum(1)

    tokens = torch.randint(1, 5, (200, 6), generator=torch.manual_seed(0))
    tokens[70] = 0
    run = ox.Run(ox.Task(Pooled(5, 5), (tokens, tokens[:, 0])), "adam", 20).advance()
    fault = bad_data(Case(run))
    assert fault.proved and list(fault.examples) == [70] and "padding" in fault.evidence


def test_watching_leaves_no_global_hook_behind():
    before = bool(nn.modules.module._has_any_global_hook())
    assert Case(ox.Run(digits(), "adam", 5).advance()).ops
    assert bool(nn.modules.module._has_any_global_hook()) == before
