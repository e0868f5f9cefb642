"""What recording costs a script, beside TensorBoard's writer and, if installed, trainscope."""

import contextlib
import importlib.util
import tempfile
import time

import psutil
import torch
from timing import header, in_turns, ratio, report, seconds
from torch import nn
from torch.nn import functional as F
from torch.utils.tensorboard import SummaryWriter

import optexplore as ox

STEPS, ROUNDS = 250, 9


def mlp():
    layers = nn.Linear(784, 512), nn.ReLU(), nn.Dropout(0.1), nn.Linear(512, 512), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(512, 10)), torch.randn(4096, 784), 256


def cnn():
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)

    model = nn.Sequential(*block(1, 16), *block(16, 32), nn.Flatten(), nn.Linear(800, 10))
    return model, torch.randn(4096, 1, 28, 28), 64


def transformer():
    blocks = (nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(2))
    model = nn.Sequential(nn.Embedding(100, 64), *blocks, nn.Flatten(), nn.Linear(32 * 64, 10))
    return model, torch.randint(100, (4096, 32)), 12


def larger_transformer():
    return *transformer()[:2], 48


def train(make, tool):
    """A whole script, from making the logger to closing it."""
    torch.manual_seed(0)
    model, inputs, size = make()
    labels, opt = torch.randint(10, (len(inputs),)), torch.optim.AdamW(model.parameters(), 1e-4)
    batches = ((inputs[rows], labels[rows]) for rows in torch.randint(len(inputs), (STEPS, size)))
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        started = time.perf_counter()
        if tool == "ours":
            rec = stack.enter_context(ox.record(model, opt, folder))
            batches = rec.batches(batches)
        elif tool == "TensorBoard":
            writer = stack.enter_context(SummaryWriter(folder))
        elif tool == "trainscope":
            from trainscope import TrainScope
            from trainscope.core.config import TrainScopeConfig

            scope = TrainScope(model, opt, config=TrainScopeConfig(run_dir=folder)).attach()
            stack.callback(scope.detach)
        for step, (x, y) in enumerate(batches):
            opt.zero_grad()
            (loss := F.cross_entropy(model(x), y)).backward()
            if tool == "ours":
                rec.log(loss=loss)
            elif tool == "TensorBoard":  # the same three curves
                norm = nn.utils.get_total_norm([param.grad for param in model.parameters()])
                for name, value in {"loss": loss.detach(), "lr": 1e-4, "norm": norm}.items():
                    writer.add_scalar(name, value, step)
            elif tool == "trainscope":
                scope.step(loss.item(), batch_index=step)
            opt.step()
        stack.close()
        taken = time.perf_counter() - started
        assert tool != "ours" or ox.load_recording(folder).replayable == [range(STEPS)]
        return taken


def overhead(make):
    tools = ["none", "ours", "TensorBoard"]
    tools += ["trainscope"] * bool(importlib.util.find_spec("trainscope"))
    times = {tool: [] for tool in tools}
    in_turns({tool: lambda t=tool: times[t].append(train(make, t)) for tool in tools}, ROUNDS)
    ratios = {tool: ratio(times[tool][1:], times["none"][1:]) for tool in tools[1:]}
    step = 1000 * sorted(times["none"])[ROUNDS // 2] / STEPS
    report(f"{make.__name__}, {step:.1f} ms a step, recorded", ratios.pop("ours"), at_most=1.03)
    print("  " + ", ".join(f"{tool} {value:.3g}" for tool, value in ratios.items()), flush=True)


def a_million_steps():
    model, process, memory = nn.Linear(4, 1), psutil.Process(), {}
    opt, x = torch.optim.SGD(model.parameters(), 1e-3), torch.randn(8, 4)
    with tempfile.TemporaryDirectory() as folder:
        with ox.record(model, opt, folder, budget_gb=0.2) as rec:
            for step, batch in enumerate(rec.batches(x for _ in range(1_000_000))):
                opt.zero_grad()
                (loss := model(batch).square().mean()).backward()
                rec.log(loss=loss)
                opt.step()
                if step % 1000 == 0:
                    part = step // 20_000
                    memory[part] = max(memory.get(part, 0), process.memory_info().rss)
        report(
            "peak memory, steps 80,000 to 100,000 over the first 20,000",
            memory[4] / memory[0],
            at_most=1.03,
        )
        report("and the last 20,000 of a million", memory[49] / memory[0], at_most=1.03)
        report(
            "seconds to open them", seconds(lambda: ox.load_recording(folder).history), at_most=2
        )


if __name__ == "__main__":
    header()
    for make in (mlp, cnn, transformer, larger_transformer):
        overhead(make)
    a_million_steps()
