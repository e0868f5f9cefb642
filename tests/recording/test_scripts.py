"""Whole scripts: recorded in one process, killed, and replayed in this one."""

import os
import pickle
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import refuses
from torch import nn

import optexplore as ox
from recording import scripts
from recording.scripts import STEPS, state_of

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"
)


def same(ours, theirs):
    return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)


def killed(kind, folder):
    done = subprocess.run([sys.executable, scripts.__file__, kind, folder], capture_output=True)
    assert done.returncode == -signal.SIGKILL, done.stderr.decode()
    truth, unrecorded = safetensors.torch.load_file(f"{folder}.safetensors"), []
    result = scripts.KINDS[kind](None, lambda model: unrecorded.append(state_of(model)))
    assert same(unrecorded[0], truth)
    past = ox.load_recording(folder)
    assert past.steps == STEPS and past.replayable == [range(STEPS)] and not past.facts
    return past, truth, result


def test_a_plain_script(tmp_path):
    past, truth, _ = killed("plain", tmp_path / "run")
    run = past.replay(scripts.cnn(), scripts.loss_fn, clip_norm=0.7)
    assert run.exact and run.step == STEPS and same(state_of(run.model), truth)
    assert run.history.loss.equals(past.history.loss) and run.history.lr.equals(past.history.lr)
    again = run.fork(at=7).advance()
    assert same(state_of(again.model), truth) and again.history.equals(run.history)


@pytest.mark.slow
def test_lightning(tmp_path):
    past, truth, _ = killed("lightning", tmp_path / "run")
    run = past.replay(scripts.lightning_module())
    assert run.exact and same(state_of(run.model), truth)
    assert np.allclose(run.history.loss, past.history.loss, rtol=1e-6)
    assert (
        np.allclose(run.history.grad_norm, past.history.grad_norm) and run.config.clip_norm == 0.7
    )
    for name in ("val_loss", "valid_loss", "penalty_epoch"):
        assert past.history[name].dropna().index.tolist() == [4, 9, 14, 19]
    assert past.history.penalty_step.notna().all()
    assert ox.sharpness(run, samples=16).values[0] > 0
    callback = pickle.loads(pickle.dumps(ox.LightningRecorder("there", budget_gb=1)))
    assert isinstance(callback, ox.LightningRecorder) and callback.options.budget_gb == 1


@pytest.mark.slow
def test_hugging_faces_trainer(tmp_path):
    past, truth, trainer = killed("trainer", tmp_path / "run")
    run = past.replay(scripts.language_model())
    assert run.exact and same(state_of(run.model), truth)
    logged = [entry for entry in trainer.state.log_history if "loss" in entry]
    for ours, theirs in {"loss": "loss", "grad_norm": "grad_norm", "lr": "learning_rate"}.items():
        for table in (past.history, run.history):
            assert np.allclose(table[ours], [entry[theirs] for entry in logged], rtol=1e-5)
    scores = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    assert past.history.valid_loss[[9, 19]].tolist() == scores[:2]


class WithBatchNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = scripts.cnn()

    def forward(self, x, labels):
        return {
            "loss": nn.functional.cross_entropy(logits := self.net(x), labels),
            "logits": logits,
        }


IMAGES = [{"x": x, "labels": y} for x, y in zip(scripts.X, scripts.Y, strict=True)]


@pytest.mark.parametrize(
    "options",
    [
        {"make_model": WithBatchNorm, "rows": IMAGES, "optim": "adafactor"},
        {"label_smoothing_factor": 0.1, "max_grad_norm": 0, "gradient_checkpointing": True},
    ],
    ids=["a module of one's own", "label smoothing"],
)
def test_other_trainers(tmp_path, options):
    trainer = scripts.under_trainer(tmp_path, bool, **options)
    run = ox.load_recording(tmp_path).replay(options.get("make_model", scripts.language_model)())
    assert run.exact and same(state_of(run.model), state_of(trainer.model))
    assert "compute_loss" not in vars(trainer) and ox.load_recording(tmp_path).status == "finished"


def test_a_trainer_with_its_own_loss(tmp_path):
    import transformers

    def loss_fn(model, batch):
        return model(batch["x"], batch["labels"])["logits"].square().mean()

    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return loss_fn(model, inputs)

    scripts.under_trainer(
        tmp_path, bool, WithBatchNorm, IMAGES, Own, bf16=False, eval_strategy="no"
    )
    assert ox.load_recording(tmp_path).replay(WithBatchNorm()).exact
    assert ox.load_recording(tmp_path).replay(WithBatchNorm(), loss_fn).exact


@pytest.mark.slow
def test_two_processes_under_ddp(tmp_path):
    folder, processes = tmp_path / "run", []
    for rank in "01":  # as torchrun starts them, but meeting at a file, so that no port is public
        environment = os.environ | {
            "GLOO_SOCKET_IFNAME": "lo",
            "RANK": rank,
            "OMP_NUM_THREADS": "1",
        }
        command = [sys.executable, scripts.__file__, "ddp", folder]
        processes.append(subprocess.Popen(command, env=environment))
    assert [process.wait(120) for process in processes] == [0, 0]
    past, truth = ox.load_recording(folder), safetensors.torch.load_file(f"{folder}.safetensors")
    run = past.replay(scripts.cnn(), scripts.loss_fn, clip_norm=0.7)
    torch.testing.assert_close(state_of(run.model), truth, rtol=1e-5, atol=1e-6)
    assert past.history["rank"].tolist() == [0.5] * 20
    assert np.allclose(run.history.loss, past.history.loss)
    rescued = ox.load_recording(f"{folder}-rescued")
    first, second = (safetensors.torch.load_file(f"{folder}-{rank}.rescued") for rank in "01")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(dict(rescued.replay().model.named_parameters()), first)
    assert rescued.history.query("skipped == 1").step.tolist() == [3, *range(10, 16)]
    (folder / "rank-1").rename(tmp_path / "elsewhere")
    with refuses("Process 1 recorded nothing"):
        ox.load_recording(folder).replay(scripts.cnn())
