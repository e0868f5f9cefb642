"""Nothing is lost: not to a killed worker, a reset, a throwaway run or a typed formula."""

import os
import random
import shutil

import pytest
import torch
from browser.lab import wait_for
from helpers import DATA, settle, weights
from tasks import X, Y
from torch import nn

import optexplore as ox
from optexplore.worker import autosave
from optexplore.worker.training import TaskSession


def state_of(live):
    """Every branch's name, history and weights."""
    state = {}
    for index, name in enumerate(live.branches):
        live.select(index)
        run = live.run
        state[name] = run.history.fillna(0).values.tolist(), weights(run.model).tolist(), run.edits
    return state


def kill_and_restart(live):
    live.worker.process.kill()
    wait_for(lambda: live.notice.button.description == "Restart")
    assert "SIGKILL" in live.problem.note.value and live.stats.state == "stopped"
    live.notice.button.click()
    assert live.branches
    return wait_for(lambda: live.notice.text.startswith("Restored") and live.notice.text)


@pytest.mark.parametrize("saves", [True, False])
@pytest.mark.slow
def test_every_branch_and_edit_survives_two_kills(dashboard, tmp_path, saves):
    live = dashboard(
        "spirals", steps=50, autosave=saves and tmp_path, autosave_every=999, device="cpu"
    )
    settle(live)
    live.fork(20), live.set(lr=0.02), live.step(), live.set(beta1=0.5), live.step()
    live.fork(0, "sgd"), live.set(momentum=0.8)
    before = state_of(live)
    for _ in range(2):
        said = kill_and_restart(live)
        assert "3 branches: AdamW up to step 50; AdamW lr=0.02, from step 20 up to step 22" in said
    assert state_of(live) == before and not live.problem.note.value


def test_reset_can_be_undone_even_after_more_training(dashboard):
    live = dashboard("spirals", steps=30, device="cpu")
    settle(live)
    live.fork(10, "lion"), live.step()
    before = state_of(live)
    live.reset(), live.step()
    assert live.branches == ["AdamW"] and live.notice.button.description == "Undo"
    live.notice.button.click()
    assert state_of(live) == before


def own_task(width=2, data=X):
    return ox.Task(
        lambda: nn.Sequential(nn.Linear(4, width), nn.Linear(width, 2)), (data, Y), name="mine"
    )


def leave(root, task, steps):
    session = TaskSession(
        task, ox.Adam(), {"steps": steps, "device": "cpu"}, autosave.Autosave(task, root)
    )
    session.play(True)
    session.work(bool)
    return session.autosave.folder


def test_earlier_runs_are_all_offered_or_accounted_for(dashboard, tmp_path):
    real = leave(tmp_path, own_task(), 90)
    throwaways = [leave(tmp_path, own_task(), 2) for _ in range(12)]
    leave(tmp_path, own_task(width=3), 5), leave(tmp_path, own_task(data=X + 1), 5)
    for folder in (real, *throwaways):
        os.utime(folder, (0, 0))
    live = dashboard(own_task(), start=False, autosave=tmp_path, device="cpu")
    offered = dict(wait_for(lambda: live.earlier_menu.options)[::-1])
    assert real in offered.values() and sum(folder.exists() for folder in throwaways) == 4
    assert "1 trained with another model; 1 trained on other data" in wait_for(
        lambda: live.earlier_note.text
    )
    live.earlier_menu.value = real
    live.resume_button.click()
    assert live.run.step == 90


def resumed(folder, task):
    session = TaskSession(task, ox.Adam(), {"device": "cpu"}, None)
    return session, session.resume(folder, [])[0]


def test_a_replay_that_differs_says_so_and_damaged_weights_are_replayed(tmp_path):
    task = ox.Task(nn.Linear(4, 2), (X, Y))
    folder = leave(tmp_path, task, 20)
    whole = ox.Run.load(folder, task, device="cpu")
    for name in ("000000020.safetensors", "000000000-1.safetensors", "numbers.bin", "layers.bin"):
        file = folder / "rank-0/branch-001" / name
        content = file.read_bytes()
        for damaged in (content[: len(content) // 2], content[:-1] + bytes([content[-1] ^ 1])):
            file.write_bytes(damaged)
            session, said = resumed(folder, task)
            assert "is damaged" in said and "not the run" not in said
            assert torch.equal(weights(session.run.model), weights(whole.model))
            assert session.run.history.equals(whole.history)
        file.write_bytes(damaged if name == "layers.bin" else content)
    assert "is not the run that it was" in resumed(folder, ox.Task(nn.Linear(4, 2), (X, Y)))[1]


@pytest.mark.parametrize("seed", range(12))
def test_any_series_of_commands_comes_back_whenever_the_weights_were_saved(tmp_path, seed):
    task, draw = own_task(), random.Random(seed)
    keeper = autosave.Autosave(task, tmp_path, seconds=999)
    session = TaskSession(task, ox.SGD(lr=0.1), {"steps": 60, "device": "cpu"}, keeper)
    commands = [
        *[lambda: session.run.advance(draw.randint(1, 6))] * 3,
        lambda: session.set({"lr": draw.choice([0.01, 0.2, 1e30])}),
        lambda: session.set({"drop": [draw.randrange(8)]}),
        lambda: session.fork(draw.randint(0, session.run.step), draw.choice([None, ox.Adam()])),
        lambda: session.select(draw.randrange(len(session.branches))),
        session.autosave_now,
    ]
    for _ in range(25):
        draw.choice(commands)()
        session.autosave_now(weights=False)
    again, said = resumed(keeper.folder, task)
    assert again.active == session.active and "Branch" not in said and "damaged" not in said
    for ours, theirs in zip(again.branches, session.branches, strict=True):
        a, b = ours.run, theirs.run
        assert (a.step, a.diverged_at, a.edits, a.config) == (
            b.step,
            b.diverged_at,
            b.edits,
            b.config,
        )
        assert a.history.equals(b.history) and ours.origin == min(theirs.origin, b.step)
        assert [ours.parent is each for each in again.branches] == [
            theirs.parent is each for each in session.branches
        ]
        torch.testing.assert_close(
            weights(a.model), weights(b.model), rtol=0, atol=0, equal_nan=True
        )


def test_an_emptied_log_is_named_and_no_other_branch_takes_its_place(tmp_path):
    folder = shutil.copytree(DATA / "saved/autosave-folder-v2", tmp_path / "copy")
    (folder / "rank-0/branch-001/events.jsonl").write_bytes(b"")
    with pytest.raises(ox.OptexploreError, match=r"branch-001.events\.jsonl is damaged"):
        ox.Run.load(folder)


@pytest.mark.parametrize("saves_again", [True, False])
def test_a_step_that_is_reached_again_by_other_edits_is_not_the_saved_one(tmp_path, saves_again):
    task = own_task()
    keeper = autosave.Autosave(task, tmp_path)
    session = TaskSession(task, ox.SGD(lr=0.1), {"device": "cpu"}, keeper)
    session.run.advance(5).set(lr=1e38).advance(1).set(lr=0.01)
    session.autosave_now()
    assert session.run.advance(1).diverged_at == 6
    session.run.set(lr=0.001).advance(1)
    session.autosave_now(weights=saves_again)
    again = resumed(keeper.folder, task)[0].run
    assert again.step == 6 and torch.equal(weights(again.model), weights(session.run.model))


@pytest.mark.filterwarnings("ignore:This run trains, but cannot be rewound")
def test_a_stream_that_diverged_comes_back_at_its_saved_weights(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(list(zip(X, Y, strict=True)) * 100)

    task = ox.Task(lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), Stream())
    keeper = autosave.Autosave(task, tmp_path)
    session = TaskSession(task, ox.SGD(lr=0.1), {"device": "cpu", "snapshot_mb": 0}, keeper)
    saved = weights(session.run.advance(10).model)
    session.autosave_now()
    assert session.run.set(lr=1e38).advance(5).step < 10
    session.autosave_now(weights=False)
    again = resumed(keeper.folder, task)[0].run
    assert again.step == 10 and torch.equal(weights(again.model), saved)


def test_a_diverged_branch_comes_back_diverged(tmp_path):
    task = ox.task("spirals")
    session = TaskSession(
        task, ox.SGD(lr=1e4), {}, autosave.Autosave(task, tmp_path, weights=False)
    )
    session.play(True)
    session.work(bool)
    assert resumed(session.autosave.folder, task)[0].run.diverged_at == session.run.diverged_at > 0


@pytest.mark.filterwarnings(
    "ignore:.*bit for bit", "ignore:The data of", "ignore:This task's valid"
)
def test_saved_folders_of_every_version_open(tmp_path):
    task, saved = ox.task("digits-mlp"), DATA / "saved"
    for version in (1, 2, 3):
        session, _ = resumed(saved / f"autosave-v{version}", task)
        assert session.names() == ["Adam", "SGD lr=0.05, from step 5"]
        assert [branch.run.step for branch in session.branches] == [12, 9]
        assert session.run.timeline.trainer.setup.packed == (version > 1)

    task = ox.task("spirals", hidden=4)
    task.fingerprint = "b7a6f8fef5737128"  # the samples', since CPUs round the spirals differently
    for name in ("autosave-v3-weights", "autosave-folder-v2"):
        session, said = resumed(saved / name, task)
        assert session.names() == ["Adam", "Adam lr=0.1, from step 4"] and "damaged" not in said
        first = ox.Run(task, "adam", steps=9, device="cpu").advance()
        for branch, run in zip(
            session.branches, (first, first.fork(4, lr=0.1).advance(3)), strict=True
        ):
            torch.testing.assert_close(weights(branch.run.model), weights(run.model))
            assert branch.run.history.loss.tolist() == pytest.approx(run.history.loss.tolist())
    for old, new in ((1, 1), (2, 3)):  # weights, and no journal
        file = saved / f"autosave-v3-weights/branch-00{old}.oxrun"
        shutil.copy(file, tmp_path / f"branch-00{new}.oxrun")
    assert resumed(tmp_path, task)[0].names() == ["Adam", "Adam lr=0.1, from step 4"]

    newer = shutil.copytree(saved / "autosave-v1", tmp_path / "newer") / "branches.json"
    newer.write_text(newer.read_text().replace('"version": 1', '"version": 99'))
    with pytest.raises(ox.OptexploreError, match="newer optexplore"):
        resumed(newer.parent, task)


def test_a_formula_keeps_what_was_set_by_hand_and_is_framed():
    playground = ox.Playground()
    playground.panel.controls["lr"].box.value = "0.05"
    playground.move_start(2, 1)
    playground.formula.value = "x*log(x) + y^2"
    assert not playground.problem.note.value and None not in playground.race.reached_at
    assert playground.racers[0].lr == 0.05 and playground.race_setup.conditions.start == (2, 1)
    assert playground.race.paths[0][-1] == pytest.approx([1 / torch.e, 0], abs=1e-6)
    playground.formula.value = "(x - 50)^2 + (y + 20)^2"
    assert playground.race_setup.conditions.start == (2, 1) and playground.race.reached_at[0]
    playground.window_panel.controls["right"].box.value = "90"
    assert playground.view.map.figure["layout"]["xaxis"]["range"][1] == 90
    playground.set_surface("beale")
    playground.undo.click()
    assert playground.racers[0].lr == 0.05 and playground.race_setup.surface.x_range[1] == 90
