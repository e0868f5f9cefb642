"""Fine-tune distilgpt2 with a LoRA adapter, on padded batches with accumulation.

    pip install transformers peft
    python examples/lora.py

It downloads the model (350 MB) and teaches it sentences from Python's own language reference. It
finds a rate, trains, checks the losses against a plain PyTorch loop, forks, draws a landscape and
saves the run. The files go into the present folder.
"""

import copy
import itertools
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

import optexplore as ox

BATCH_SIZE, ACCUMULATE = 4, 2


def sentences(count: int) -> list[str]:
    """Short sentences, of very different lengths."""
    text = " ".join(" ".join(topics[key] for key in sorted(topics)).split())
    found = list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][^.=>*|]{15,110}\.(?= )", text)))
    return found[:count]


def padded(rows: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    """A batch as long as its longest sentence. The label -100 marks the padding."""
    labels = pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def make_task(base: Any, encode: Callable[[str], list[int]]) -> ox.Task:
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, fan_in_fan_out=True)
    torch.manual_seed(0)
    model = peft.get_peft_model(base, adapter)
    rows = [torch.tensor(encode(sentence)) for sentence in sentences(288)]
    train, valid = [row for index, row in enumerate(rows) if index % 9], rows[::9]
    sampler: Any = DistributedSampler(train, num_replicas=1, rank=0)  # a shuffle that we can repeat
    return ox.Task(
        model,
        DataLoader(train, BATCH_SIZE, sampler=sampler, collate_fn=padded),
        DataLoader(valid, BATCH_SIZE, collate_fn=padded),
        name="distilgpt2 with LoRA",
        layer_modes="keep",  # dropout stays off, so that a plain loop can be compared
    )


def plain_losses(task: ox.Task, lr: float, steps: int) -> list[float]:
    """The same training by hand, with each step's sentences in one big batch."""
    model, rows = copy.deepcopy(task.model), task.train.dataset
    opt = torch.optim.AdamW(model.parameters(), lr)
    sampler: Any = DistributedSampler(rows, num_replicas=1, rank=0)
    loader, losses = (
        DataLoader(rows, BATCH_SIZE * ACCUMULATE, sampler=sampler, collate_fn=padded),
        [],
    )
    for batch in itertools.islice(loader, steps):
        opt.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        losses.append(loss.item())
    return losses


@contextmanager
def timed(label: str) -> Iterator[None]:
    started = time.monotonic()
    yield
    print(f"  {label} took {time.monotonic() - started:.0f} s", flush=True)


def main(
    base: Any, encode: Callable[[str], list[int]], steps: int = 30, **quicker: Any
) -> dict[str, Any]:
    task, config = make_task(base, encode), ox.AdamW(lr=1e-3, clip_norm=1.0)

    with timed("Finding a rate"):
        found = ox.lr_find(task, config, accumulate=ACCUMULATE, **quicker)
        print(found)
    config = config.replace(lr=found.suggestion or config.lr)

    with timed("Training"):
        run = ox.Run(task, config, steps, device="cpu", accumulate=ACCUMULATE)
        before = run.evaluate()["loss"]
        print(
            f"The validation loss went from {before:.3f} to {run.advance().evaluate()['loss']:.3f}."
        )
    gap = abs(run.history.loss / plain_losses(task, config.lr, steps) - 1).max()
    print(f"Its losses are within {gap:.0e} of a plain loop's.")

    with timed("Forking"):
        fork = run.fork(at=2 * steps // 3).advance()
        print(ox.diff(run, fork))

    with timed("The landscape"):
        land = ox.landscape(run, "pca", size=25, samples=quicker.get("samples"))
        print(land)
    land.plot().write_html("lora-landscape.html")

    run.save("lora.oxrun", frozen=False)
    run.export("lora.safetensors", frozen=False)
    print(f"The saved run is {Path('lora.oxrun').stat().st_size / 1e6:.1f} MB.")
    print(ox.Run.load("lora.oxrun", task, device="cpu"))
    return {"run": run, "fork": fork, "gap": gap, "landscape": land, "before": before}


if __name__ == "__main__":
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    main(transformers.AutoModelForCausalLM.from_pretrained(name), tokenizer.encode)
