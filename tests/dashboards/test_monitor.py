"""The monitor says what the folders hold, and its sliders reach a script."""

import numpy as np
import pytest
import torch
from helpers import decoded, refuses, wait_for
from recording.loops import alike, batches, loss_fn, mlp, recorded

import optexplore as ox


@pytest.fixture
def monitor():
    made = []
    yield lambda folders: made.append(ox.Monitor(folders)) or made[-1]
    for board in made:
        board.close()


def test_it_waits_follows_and_marks_a_spike(tmp_path, monitor):
    board = monitor([tmp_path / "<a>", tmp_path / "b"])
    assert board.stats.state == "waiting" and not board.plot.frame
    steps = [(*batch, 9.0 * (step == 40)) for step, batch in enumerate(batches(60))]
    recorded(tmp_path / "<a>", data=steps, loss=lambda model, b: loss_fn(model, b) + b[2])
    wait_for(lambda: board.stats.state == "finished")
    board.draw()
    (marks,) = [trace for trace in board.plot.frame["traces"] if trace["name"] == "trouble"]
    assert decoded(marks["x"]).tolist() == [40] and board.stats.numbers["<a>"] == "Step 60"
    assert "<a>" not in board.stats.value
    exec(board.code(), names := {})
    assert names["past"].history.equals(board.recordings[0].history)
    for view in ("layers", "logged"):
        board.tabs.value = view
        assert board.side.frame["traces"]
    with refuses("No script is recording"):
        board.set(lr=1)
    board.select(1)
    assert board.stats.state == "waiting" and not board.side.frame


@pytest.mark.parametrize("steer", [True, False])
def test_steering_a_script_beside_its_scheduler(tmp_path, monitor, steer):
    model, board = mlp(), monitor(tmp_path)
    opt = torch.optim.AdamW(model.parameters(), 0.02)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)
    (tmp_path / "steering.jsonl").write_text('{"lr": 99}\n')  # meant for an earlier take
    with ox.record(model, opt, tmp_path, steer=steer) as rec:
        for step, batch in enumerate(rec.batches(batches(12))):
            if step == 5 and not steer:
                with refuses("steer=True"):
                    board.set(lr=0.01)
            elif step == 5:
                board.set(beta2=0.9, clip_norm=0.05)
                board.panel.controls["lr"].box.value = "0.01"
                with refuses("less than 1"):
                    board.set(beta1=2)
                assert "Waiting" in board.steering.text
                wait_for(lambda: len(rec._out.requests) == 2)
            elif step == 6 and steer:
                wait_for(lambda: board.steering.text == "The script took lr=0.01 at step 5.")
            opt.zero_grad()
            loss_fn(model, batch).backward()
            opt.step()
            scheduler.step()
    past, steps = ox.load_recording(tmp_path), np.arange(12)
    assert np.allclose(past.history.lr, 0.02 * 0.9**steps / (1 + steer * (steps >= 5)))
    assert [edit.step for edit in past.edits] == [5, 5] * steer
    run = past.replay(mlp(), loss_fn)
    assert run.exact and alike(run.model, model)
