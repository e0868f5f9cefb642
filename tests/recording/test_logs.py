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


TABLES = {
    "thousands": 'step,loss\n999,0.5\n"1,049","1,250.25"\n',
    "semicolons": "step;loss\n999;0.5\n1049;1250.25\n",
    "decimal commas": "step;loss\n999;0,5\n1.049;1.250,25\n;\n",
    "tabs": "step\tloss\n999\t5E-1\n1\u00a0049\t1250.25\n",
    "sorted downwards": "step, loss\n1049.0, 1250.25\n999.0, 0.5\n",
    "retyped": "STEP,Train Loss\n999,0.5\n1000,n/a\n1049,1250.25\n",
    "joined": "step,loss\n999,0.5\nstep,loss\n1049,1250.25\n",
    "a chart's": '"Step","a - train/loss","a - train/loss__MIN"\n999,0.5,0\n1049,1250.25,',
    "a history": ",_step,_runtime,loss,note\n0,999,3.5,0.5,text\n1,1049,4.5,1250.25,\n",
}


@pytest.mark.parametrize("name", TABLES)
def test_tables_as_people_save_them(tmp_path, name):
    (file := tmp_path / "log.csv").write_text(TABLES[name], "utf-8")
    history = ox.load_recording(file).history
    assert history.step.tolist() == [999, 1049] and history.loss.tolist() == [0.5, 1250.25]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no columns"),
        ("step;loss\n1;2,303\n2;1,912\n", "decimals or thousands"),
        ("step,loss\n1,0.5\n1.049,0.5\n", "1.049.* not a whole number"),
        ("step,loss\n1,0.5\n2,0.4\n3,#NUM!\n", "#NUM!.* at step 3"),
    ],
)
def test_a_cell_that_cannot_be_read_is_named(tmp_path, text, cause):
    (file := tmp_path / "log.csv").write_text(text)
    with refuses(cause):
        ox.load_recording(file)


def test_each_run_of_a_chart_is_its_own(tmp_path):
    (file := tmp_path / "chart.csv").write_text("Step,a - loss,b - loss\n0,1,2\n1,3,\n")
    past = ox.load_recording(file)
    assert [run.history.loss.tolist() for run in (past, *past.others)] == [[2], [1, 3]]


def test_the_trainers_loss_of_zero_is_a_nan(tmp_path):
    rows = '{"step": 1, "loss": 0.0, "grad_norm": 0.0}, {"step": 2, "loss": 0.0, "grad_norm": NaN}'
    (tmp_path / "trainer_state.json").write_text(f'{{"log_history": [{rows}]}}')
    assert ox.load_recording(tmp_path).history.loss.isna().tolist() == [False, True]


def board(folder, steps, value, tag="loss", **options):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(folder, **options) as writer:
        for step in steps:
            (writer.add_scalars if isinstance(value, dict) else writer.add_scalar)(tag, value, step)
    return ox.load_recording(folder)


def test_tensorboard_after_a_restart(tmp_path):
    board(tmp_path, range(40), 1)
    past = board(tmp_path, range(20), 2)
    assert [run.history.loss.tolist() for run in (past, *past.others)] == [[2] * 20, [1] * 40]
    assert board(tmp_path, range(10, 15), 3).history.loss.tolist() == [2] * 10 + [3] * 5
    assert board(tmp_path, [14], 4, purge_step=5).history.step.tolist() == [0, 1, 2, 3, 4, 14]
    assert board(tmp_path / "epochs", [0, 5, 0, 5], 1).history.step.tolist() == [0, 5, 10, 15]


def test_tensorboards_other_layouts(tmp_path):
    history = board(tmp_path / "a", range(3), {"train": 1, "val": 2}, "Loss").history
    assert history.loss.tolist() == [1] * 3 and history.valid_loss.tolist() == [2] * 3
    assert board(tmp_path / "b", range(3), 7, "losses/value_loss").history.loss.tolist() == [7] * 3
