"""The monitor says what the folders hold now, and leads from a faulty script to its cure."""

import copy
import shutil

import numpy as np
import pytest
import torch
from helpers import decoded, refuses, wait_for
from recording.loops import alike, batches, loss_fn, mlp, recorded
from torch.nn.functional import mse_loss

import optexplore as ox
from optexplore.worker.following import ScriptSession


def seen(session):
    """The report, once the folders have been read and the probes are done."""
    session.refresh()
    while job := session.next_job():
        list(job)
        session.job = None
        session.refresh()
    return session.report()


def regression(folder, rate, steps=60, clears=True, logs=False, seed=0):
    torch.manual_seed(seed)
    x, model = torch.randn(steps + 1, 16, 4), torch.nn.Linear(4, 1)
    opt = torch.optim.SGD(model.parameters(), rate)
    with ox.record(folder=folder) as rec:
        for step, batch in enumerate(x[1:]):
            if clears:
                opt.zero_grad()
            mse_loss(model(batch), batch.sum(1, keepdim=True)).backward()
            opt.step()
            if step % 10 == 9:
                with torch.no_grad():
                    valid = mse_loss(model(x[0]), x[0].sum(1, keepdim=True)).item()
                rec.log(**{"val_accuracy": 1 / (1 + valid)} if logs else {})
    return model, valid


def test_it_waits_follows_and_marks_a_spike(tmp_path):
    board = ox.Monitor([tmp_path / "<a>", tmp_path / "b"], view="curves")
    wait_for(lambda: board.stats.state == "waiting")
    assert not board.view.curves.frame
    steps = [(*batch, 9.0 * (step == 40)) for step, batch in enumerate(batches(60))]
    recorded(tmp_path / "<a>", data=steps, loss=lambda model, b: loss_fn(model, b) + b[2])
    wait_for(lambda: board.report.status == "finished")
    (marks,) = [trace for trace in board.view.curves.frame["traces"] if trace["name"] == "trouble"]
    assert decoded(marks["x"]).tolist() == [40] and board.stats.numbers["<a>"] == "Step 60"
    assert "<a>" not in board.stats.value
    for view, begins in (("layers", "update_ratio"), ("logged", "logged:")):
        board.view.tabs.value = view
        wait_for(lambda begins=begins: board.report.view.startswith(begins))
        assert board.view.side.figure["data"]
    with refuses("No script is recording"):
        board.set(lr=1)
    board.select(1)
    wait_for(lambda: board.stats.state == "waiting")
    board.close()


def test_a_folder_of_runs_is_ranked_by_one_measure(tmp_path):
    rates = {"run-10": 0.001, "run-2": 0.1, "run-1": 0.01}
    scores = {
        k: regression(tmp_path / "runs" / k, v, logs=k == "run-1")[1] for k, v in rates.items()
    }
    session = ScriptSession([tmp_path / "runs"], {})
    report = seen(session)
    assert [row.name for row in report.branches] == ["run-1", "run-2", "run-10"]
    assert report.measure == "validation loss"
    for row in report.branches:
        assert row.rank == pytest.approx(scores[row.name]) and row.settings == {
            "lr": rates[row.name]
        }
    session.select(2)
    assert seen(session).columns == report.columns
    exec(session.script(), names := {})
    assert names["run"].path.name == "run-10"


def test_what_is_shown_is_what_is_there_now(tmp_path):
    folder = tmp_path / "run"
    regression(folder, 0.1, clears=False)
    session = ScriptSession([folder], {})
    session.diagnose()
    assert "zero" in seen(session).diagnosis
    regression(folder, 0.01, steps=30)
    report = seen(session)
    assert report.step == 30 and not report.diagnosis and "started again" in report.warnings[0]
    assert [row.name for row in report.branches] == ["run, start 1", "run"]
    shutil.rmtree(folder)
    report = seen(session)
    assert (report.step, report.status, report.warnings) == (0, "waiting", [])
    with refuses("nothing to diagnose"):
        session.diagnose()


def test_a_restart_is_told_with_the_steering_that_it_dropped(tmp_path):
    model = mlp()
    for request in ({"lr": 0.001}, None):
        opt = torch.optim.SGD(model.parameters(), 0.1)
        with ox.record(folder=tmp_path, steer=True) as rec:
            rec._out.steering.hear(request)
            for batch in batches(10):
                opt.zero_grad(), loss_fn(model, batch).backward(), opt.step()
    (news,) = seen(ScriptSession([tmp_path], {})).warnings
    assert "resumed at step 10" in news and "no longer applies" in news


def test_lightnings_logs_are_listed_with_their_own_steps(tmp_path):
    for version, score in enumerate((0.7, 0.9)):
        (folder := tmp_path / f"version_{version}").mkdir()
        (folder / "metrics.csv").write_text(f"step,loss,val_acc\n49,2,\n99,1,{score}\n")
    report = seen(ScriptSession([tmp_path], {}))
    assert [row.result for row in report.branches] == ["70.0%", "90.0%"]
    assert report.branches[1].rank < report.branches[0].rank
    assert report.numbers == {"training loss": "1", "accuracy at step 99": "70.0%"}


def test_a_cure_is_a_branch_by_the_same_measure_in_another_colour(tmp_path):
    regression(tmp_path, 0.1, clears=False, logs=True)
    session = ScriptSession([tmp_path], {})
    session.diagnose()
    assert seen(session).measure == "validation accuracy"
    session.take_cure(), session.take_cure()
    assert session.running and len(session.branches) == 2
    session.advance(None)
    session.look(None, 15, "landscape")
    report = seen(session)
    ill, cured = report.branches
    assert cured.rank == pytest.approx(regression(tmp_path / "twin", 0.1)[1], abs=1e-4)
    assert report.measure == "validation loss" and ill.line["color"] != cured.line["color"]
    middle = [t for t in report.traces if t["name"] == cured.name and t.get("yaxis") == "y2"]
    assert not len(middle[0]["y"]) and len(report.side.frame["paths"]) == 2
    session.look(None, 15, "curves")
    exec(session.script(), names := {})
    assert alike(names["run"].model, session.run.model)


def test_a_strangers_recording_runs_nothing_until_it_is_trusted(tmp_path, monkeypatch):
    regression(tmp_path / "theirs", 0.1, clears=False)
    monkeypatch.setenv("OPTEXPLORE_HOME", str(tmp_path / "another home"))
    session = ScriptSession([tmp_path / "theirs"], {})
    session.look(None, 15, "landscape")
    with monkeypatch.context() as patch:
        patch.setattr("optexplore.recorder.pickles.load", lambda *_: pytest.fail("unpickled"))
        session.diagnose()
        report = seen(session)
        assert report.standing.needs_trust and not report.cure and report.settings.rate == 0.1
        with refuses("runs the code"):
            session.fork(10)
    session.trust()
    report = seen(session)
    assert report.cure and not report.standing.needs_trust


def test_a_script_is_steered_and_paused_through_its_folder(tmp_path):
    model, session = mlp().eval(), ScriptSession([tmp_path], {})
    twin, opt = copy.deepcopy(model), torch.optim.AdamW(model.parameters(), 0.02)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(opt, 0.05, 20)
    (tmp_path / "steering.jsonl").write_text('{"lr": 99}\n')  # meant for an earlier start
    with ox.record(folder=tmp_path, steer=True) as rec:
        for step, batch in enumerate(rec.batches(data := list(batches(12)))):
            opt.zero_grad()
            loss_fn(model, batch).backward()
            opt.step()
            scheduler.step()
            if step == 5:  # the peak
                wait_for(lambda: seen(session).settings.rate == pytest.approx(0.05))
                assert session.report().settings.config.get("beta1") == pytest.approx(0.85)
                session.slide({"lr": 0.01}, seen=0.05)
                session.set({"beta1": 0.5, "clip_norm": 0.05})
                with refuses("less than 1"):
                    session.set({"beta1": 2})
                assert "Waiting" in session.report().standing.note
                wait_for(lambda: len(rec._out.steering.requests) == 2)
            elif step == 6:
                wait_for(lambda: seen(session).standing.note.startswith("The script took beta1"))
    past, rates = ox.load_recording(tmp_path), []
    opt = torch.optim.AdamW(twin.parameters(), 0.02)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(opt, 0.05, 20)
    for batch in data:
        rates.append(opt.param_groups[0]["lr"])
        opt.zero_grad(), loss_fn(twin, batch).backward(), opt.step(), scheduler.step()
    assert np.allclose(past.history.lr, [*rates[:6], *(0.01 * np.divide(rates[6:], rates[6]))])
    assert [edit.step for edit in past.edits] == [6, 6]
    for run in (past.replay(), past.replay(mlp(), loss_fn)):
        assert run.exact and alike(run.model, model)
    assert seen(session).standing.forks_at == 0
    session.fork(3)
    session.advance(None)
    assert alike(session.run.model, twin)  # as though it had never been steered
    exec(session.script(), names := {})
    session.save(tmp_path / "fork.oxrun")
    assert alike(names["run"].model, twin) and alike(
        ox.Run.load(tmp_path / "fork.oxrun").model, twin
    )


def test_a_forks_slider_is_the_rate_in_force(tmp_path):
    opt = torch.optim.SGD((model := mlp()).parameters(), 1)
    with ox.record(folder=tmp_path):
        for step, batch in enumerate(batches(20)):
            opt.param_groups[0]["lr"] = 0.01 * (step + 1)
            opt.zero_grad(), loss_fn(model, batch).backward(), opt.step()
    session = ScriptSession([tmp_path], {})
    session.rewind(4)
    assert seen(session).settings[1:] == (0.05, "Learning rate", "its schedule then rises to 0.2")
    session.fork(4)
    session.slide({"lr": 0.01}, 0.05)
    session.advance(6)
    assert session.run.history.lr[4:].tolist() == pytest.approx(0.002 * np.arange(5, 11))
    assert session.names()[1] == "SGD lr=0.01, from step 4"
