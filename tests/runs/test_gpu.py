"""These run whenever there is a CUDA card: `python run.py gpu`."""

import pytest
import torch
from helpers import BUILT_IN, small_model, train, weights
from tasks import awkward_run, awkward_task

import optexplore as ox
from optexplore.worker.hosts.training import Session

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", BUILT_IN)
def test_optimizers_agree_with_the_cpu(name):
    config, models = ox.optimizer(name, lr=0.01, clip_norm=1), [small_model(), small_model().cuda()]
    cpu, gpu = (train(model, config.build(model), 10).cpu() for model in models)
    torch.testing.assert_close(gpu, cpu, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_deterministic_runs_replay_and_resume(precision, tmp_path):
    state = torch.cuda.get_rng_state()
    run = awkward_run(device="auto", deterministic=True, precision=precision).advance(15)
    run.save(tmp_path / "run")
    run.advance()
    assert run.device.type == "cuda" and torch.equal(torch.cuda.get_rng_state(), state)
    for twin in (run.fork(at=9), ox.Run.load(tmp_path / "run", awkward_task())):
        assert torch.equal(weights(twin.advance().model), weights(run.model))


def test_an_ordinary_step_never_waits_for_the_device():
    trainer = ox.Run("digits-mlp", ox.AdamW(clip_norm=1), 100).advance(2).timeline.trainer
    assert trainer.train_feed.resident and trainer.opt.param_groups[0]["fused"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert trainer.step(2)["loss"].is_cuda
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_divergence_is_found_between_reads():
    run = awkward_run(ox.SGD(weight_decay=1), 200, device="cuda").advance(10).set(lr=1e12).advance()
    assert run.status == "diverged" and all(p.isfinite().all() for p in run.model.parameters())


def test_the_dashboard_trains_on_the_card():
    live = ox.LiveTraining(start=False, autosave=False)
    live.step()
    report = live.worker.call(Session.report).result()
    live.close()
    assert report.device == torch.cuda.get_device_name() and report.memory > 0


def test_probes_and_sweeps_agree_with_the_cpu():
    cpu, gpu = (
        ox.Run("digits-mlp", ox.SGD(lr=0.1), 20, device=d).advance() for d in ("cpu", "cuda")
    )
    assert ox.sharpness(gpu).values == pytest.approx(ox.sharpness(cpu).values, rel=1e-2)
    assert ox.landscape(gpu, "pca", 5).loss == pytest.approx(
        ox.landscape(cpu, "pca", 5).loss, rel=1e-2
    )
    grid = {"lr": [0.01, 0.03, 0.1]}
    here, there = (ox.sweep("digits-mlp", "sgd", grid, 20, device=d).table for d in ("cpu", "cuda"))
    assert set(there.method) == {"batched"}
    assert list(there.valid_loss) == pytest.approx(list(here.valid_loss), rel=1e-3)
