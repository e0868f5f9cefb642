"""Other tools' logs, as those tools write them."""

import numpy as np
import pytest
from helpers import refuses

import optexplore as ox

LOSSES = [2.0, 1.5, float("nan"), 0.25]


def check(past, steps):
    assert past.history.step.tolist() == steps and past.status == "imported" and past.plot().data
    assert np.array_equal(past.history.loss, LOSSES, equal_nan=True) and past.layers.empty
    assert past.history.lr.eq(0.5).all() and past.history.valid_loss.dropna().tolist() == [0.75]
    with refuses("another tool's log"):
        past.replay(None)


def test_a_trainers_state(tmp_path):
    from transformers import TrainerState

    logs = [{"step": 5 * n + 5, "loss": x, "learning_rate": 0.5} for n, x in enumerate(LOSSES)]
    logs += [{"step": 20, "eval_loss": 0.75}, {"step": 20, "train_loss": 9, "train_runtime": 1}]
    for step, count in ((5, 1), (20, 6)):
        (folder := tmp_path / f"checkpoint-{step}").mkdir()
        TrainerState(log_history=logs[:count]).save_to_json(folder / "trainer_state.json")
    check(ox.load_recording(tmp_path), [5, 10, 15, 20])
    (file := folder / "trainer_state.json").write_text(file.read_text(), "utf-16")
    check(ox.load_recording(file), [5, 10, 15, 20])
    file.write_text('{"log_history": [')
    with refuses("damaged, or is not a training log"):
        ox.load_recording(file)


def test_lightnings_csv(tmp_path):
    from lightning.pytorch.loggers import CSVLogger

    logger = CSVLogger(tmp_path)
    for step, loss in enumerate(LOSSES):
        logger.log_metrics({"lr-Adam": 0.5, "lr-Adam-momentum": 0.9}, step)
        logger.log_metrics({"train_loss_step": loss, "epoch": 0}, step)
    logger.log_metrics({"val_loss": 0.75, "train_loss_epoch": 7}, 3)
    logger.save()
    check(ox.load_recording(logger.log_dir), [0, 1, 2, 3])
    file = next(tmp_path.rglob("metrics.csv"))
    file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    check(ox.load_recording(file), [0, 1, 2, 3])
    with refuses("These in it do: version_0"):
        ox.load_recording(tmp_path / "lightning_logs")


@pytest.mark.parametrize("new_style", [False, True])
def test_tensorboard(tmp_path, new_style):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        writer.add_text("notes", "not a number")
        for step, loss in enumerate(LOSSES):
            writer.add_scalar("Loss/train", loss, step, new_style=new_style)
            writer.add_scalar("train/learning_rate", 0.5, step, new_style=new_style)
        writer.add_scalar("Loss/val", 0.75, 3)
    check(ox.load_recording(tmp_path), [0, 1, 2, 3])
