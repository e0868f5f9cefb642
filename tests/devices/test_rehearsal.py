"""What can be known about the GPU path without a GPU."""

import os
import runpy
import subprocess
import sys

import pytest
import torch
from helpers import ROOT
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

import optexplore as ox
from optexplore.recorder.metering import Meter
from optexplore.runs.devices import pick_device


def python(*arguments, given=None):
    paths = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    options = {"cwd": ROOT, "env": os.environ | paths, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, *arguments], input=given, **options)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    return done.stdout


@pytest.mark.slow
def test_the_gpu_tests_and_benchmark_are_rehearsed_and_reported(tmp_path):
    # Other processes and the compiler know no pretend card, nor has it cuDNN's RNNs.
    left_out = "worker pool compiled command without_one awkward confirmed Recurrent"
    chosen = f"not ({' or '.join(left_out.split())})"
    python("benchmarks/gpu_report.py", "--rehearse", "-k", chosen, "--to", tmp_path / "report")
    report = (tmp_path / "report").read_text()
    assert report.count("PASSED") > 50 and report.count("(target") == 6
    assert not any(str(path) in report for path in (ROOT, tmp_path, sys.prefix))


def test_the_report_goes_on_past_a_failure_and_a_hang_and_has_no_paths(tmp_path):
    script = runpy.run_path(str(ROOT / "benchmarks/gpu_report.py"))
    parts = {
        "fails": ["-c", "import os; raise OSError(os.getcwd(), os.path.expanduser('~/data'))"],
        "hangs": ["-c", "print('so far'); import time; time.sleep(99)"],
        "passes": ["-c", "print('fine')"],
    }
    failed, stopped, passed = script["together"](parts, 3, tmp_path)
    assert "OSError: [Errno <checkout>] ~/data" in failed.text and failed.outcome == "failed"
    assert (stopped.text, stopped.outcome) == ("so far", "stopped after 3 s")
    assert (passed.text, passed.outcome) == ("fine", "passed")


class Counted(nn.Linear):
    def forward(self, x, y, num_items_in_batch):
        return (super().forward(x) - y).square().sum() / num_items_in_batch


class TwoCards(nn.DataParallel):
    def forward(self, **inputs):
        halves = ({name: each.chunk(2)[n] for name, each in inputs.items()} for n in (0, 1))
        return torch.cat([self.module(**half) for half in halves])


@pytest.mark.filterwarnings("ignore:.*off by .*e-(0[7-9]|1)")  # its sums are in another order
@pytest.mark.parametrize("is_whole", [True, False])
def test_a_trainers_count_with_a_row_for_each_card_replays_on_one(is_whole, tmp_path):
    model = TwoCards(Counted(3, 1))
    model.device_ids, model.dim, opt = [0, 1], 0, torch.optim.SGD(model.parameters(), 0.1)
    rows = [{"x": x, "y": x[:1] * 2} for x in torch.randn(16, 3)]
    with ox.record(folder=tmp_path):
        for batch in DataLoader(rows, 4):
            opt.zero_grad()
            loss = model(
                **batch, num_items_in_batch=torch.tensor(4 if is_whole else 2).expand(2, 1)
            )
            if is_whole:  # as with average_tokens_across_devices
                loss *= 2
            loss.mean().backward()
            opt.step()
    past = ox.load_recording(tmp_path)
    for run in past.replay(), past.replay(Counted(3, 1), lambda model, batch: model(**batch)):
        torch.testing.assert_close(next(run.model.parameters()), model.module.weight)


def test_watching_stops_before_it_can_break_the_capture_of_a_graph(tmp_path, monkeypatch):
    (weight := torch.ones(2, requires_grad=True)).sum().backward()
    meter = Meter(opt := torch.optim.SGD([weight], 0.5), tmp_path)
    opt.step()
    for name in ("is_initialized", "is_current_stream_capturing"):
        monkeypatch.setattr(torch.cuda, name, lambda: True)
    with pytest.warns(match="CUDA graph"):
        opt.step()
    meter.close()
    assert not weight.any() and ox.load_recording(tmp_path).steps <= 1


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
