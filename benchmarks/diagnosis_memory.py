"""The memory that `ox.diagnose` adds, over that of the weights and the optimizer's state.

python benchmarks/diagnosis_memory.py [CASE ...]     by default, every case but lora

Each case has a process of its own. "lora" downloads distilgpt2.
"""

import subprocess
import sys
import tempfile
import threading
import time
from pydoc_data.topics import topics

import psutil
import torch
from timing import header, report
from torch import nn

import optexplore as ox


def wide_task() -> ox.Task:
    """A network of 11 million weights."""

    def model() -> nn.Module:
        hidden = (layer for _ in range(3) for layer in (nn.Linear(1900, 1900), nn.ReLU()))
        return nn.Sequential(nn.Linear(64, 1900), nn.ReLU(), *hidden, nn.Linear(1900, 10))

    digits = ox.task("digits-mlp")
    return ox.Task(model, digits.train.tensors, digits.valid.tensors, batch_size=32)


def trained(task: ox.Task, first: float, steps: int = 60, **later: float) -> ox.Run:
    run = ox.Run(task, ox.AdamW(lr=first), steps, device="cpu").advance(steps // 2, progress=False)
    return run.set(**later).advance(progress=False)


def recorded(folder: str) -> tuple[object, torch.optim.Optimizer]:
    task = wide_task()
    torch.manual_seed(0)
    model, (x, y) = task.make_model(0), task.train.tensors
    opt = torch.optim.AdamW(model.parameters(), 3e-4, fused=True)
    with ox.record(folder=folder):
        for step, rows in enumerate(torch.randint(len(x), (60, 32))):
            opt.param_groups[0]["lr"] = 3e-4 if step < 30 else 0.1
            opt.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            opt.step()
    return ox.load_recording(folder), opt


def lora_task() -> ox.Task:
    import peft
    import transformers

    name = "distilbert/distilgpt2"
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, fan_in_fan_out=True)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(name), adapter)
    words = transformers.AutoTokenizer.from_pretrained(name).encode(topics["types"][:2000])
    windows = torch.tensor(words).unfold(0, 8, 8)
    return ox.Task(model, {"input_ids": windows, "labels": windows}, batch_size=2)


RUNS = {
    "healthy": lambda: trained(wide_task(), 3e-4),
    "rate-jumps": lambda: trained(wide_task(), 3e-4, lr=0.1),
    "rate-too-low": lambda: trained(wide_task(), 1e-8),
    "lora": lambda: trained(lora_task(), 1e-3, steps=24, lr=1.0),
}


def measure(case: str, folder: str) -> None:
    if case == "recorded":
        subject, opt = recorded(folder)
        weights = opt.param_groups[0]["params"]
    else:
        subject = RUNS[case]()
        opt, weights = subject.optimizer, subject.model.parameters()
    moments = (value for state in opt.state.values() for value in state.values())
    size = sum(tensor.nbytes for tensor in (*weights, *moments) if torch.is_tensor(tensor))
    diagnose, process, done = ox.diagnose, psutil.Process(), threading.Event()
    resident, started = [process.memory_info().rss], time.process_time()

    def watch() -> None:
        while not done.wait(0.002):
            resident.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    found = diagnose(subject, progress=False)
    done.set()
    added, said = max(resident) - resident[0], [each.title for each in found.findings]
    print(f"{case}: {found.verdict} {said} in {time.process_time() - started:.0f} s", *found.notes)
    report(f"  {added / 1e6:,.0f} MB more, over {size / 1e6:,.0f} MB", added / size, at_most=4)


if __name__ == "__main__":
    cases = sys.argv[1:] or ["healthy", "rate-jumps", "rate-too-low", "recorded"]
    if len(cases) == 1:
        with tempfile.TemporaryDirectory() as folder:
            measure(cases[0], folder)
    else:
        header()
        for case in cases:
            subprocess.run([sys.executable, __file__, case], check=True)
