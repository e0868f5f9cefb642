"""What can be known about the GPU path without a GPU."""

import os
import subprocess
import sys

import pytest
import torch
from helpers import ROOT
from torch.utils._python_dispatch import TorchDispatchMode

import optexplore as ox
from optexplore.runs.devices import pick_device


def python(*arguments, given=None):
    paths = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    options = {"cwd": ROOT, "env": os.environ | paths, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, *arguments], input=given, **options)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    return done.stdout


@pytest.mark.slow
def test_the_gpu_tests_pass_on_a_pretend_card_with_no_jupyter():
    plugins = "-p", "devices.bare", "-p", "devices.pretend_card", "-p", "no:hypothesispytest"
    printed = python("-m", "pytest", "-q", "-m", "gpu", *plugins)
    assert " passed" in printed and "skipped" not in printed


@pytest.mark.slow
def test_the_gpu_benchmark_runs_small():
    code = "import devices.bare, runpy, sys; sys.path.insert(0, 'benchmarks'); "
    code += "runpy.run_path('benchmarks/gpu.py')"
    assert python("-c", code, "--device=cpu", "--small").count("(target") == 4


def test_choosing_a_card_does_not_start_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    for name in ("is_available", "current_device", "init"):
        monkeypatch.setattr(torch.cuda, name, lambda name=name: pytest.fail(f"{name} starts it"))
    assert pick_device() == torch.device("cuda", 0)


def test_the_text_task_uses_no_kernel_that_cuda_cannot_repeat():
    called = set()

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            called.add(func.overloadpacket.__name__)
            return func(*args, **kwargs or {})

    trainer = ox.Run("text-transformer", steps=2, device="meta").timeline.trainer
    with Noting():
        trainer.step(0)
    assert "nll_loss_forward" in called and "nll_loss2d_forward" not in called


SWITCHES = """
import pickle, subprocess, sys, torch, optexplore as ox
from optexplore.runs.devices import read_switches
{}
before = read_switches()
model = torch.nn.GRU(1, 2)
loss_fn = lambda model, x: seen.append(read_switches()) or model(x)[0].square().mean()
seen = []
ox.sharpness(ox.Task(model, torch.ones(3, 1), loss_fn=loss_fn))
assert read_switches() == before
assert all(each | {{"cudnn.enabled": True}} == before for each in seen)
there = "import pickle, sys; from optexplore.runs.devices import *; "
there += "set_switches(given := pickle.load(sys.stdin.buffer)); assert read_switches() == given"
subprocess.run([sys.executable, "-c", there], input=pickle.dumps(before), check=True)
print(before["matmul"], before["cudnn.conv.fp32_precision"])
"""


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("torch.backends.fp32_precision = 'ieee'", "highest"),
        ("torch.set_float32_matmul_precision('high')", "high tf32"),
        ("torch.backends.cudnn.allow_tf32 = False", "highest none"),
    ],
)
def test_probes_leave_tf32_alone_and_workers_copy_it(setting, expected):
    assert python("-c", SWITCHES.format(setting)).startswith(expected)
