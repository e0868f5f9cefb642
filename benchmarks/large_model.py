"""A landscape and a sharpness for distilgpt2, which it downloads, with the peak memory."""

import resource
from pydoc_data.topics import topics

import torch
import transformers
from timing import header, report, seconds

import optexplore as ox

header()
name = "distilbert/distilgpt2"
model = transformers.AutoModelForCausalLM.from_pretrained(name)
text = "\n".join(topics.values())[:100_000]
tokens = torch.tensor(
    transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
)
windows = tokens.unfold(0, 32, 32)
task = ox.Task(model, {"input_ids": windows, "labels": windows}, batch_size=4)
run = ox.Run(task, ox.AdamW(lr=1e-4), steps=20, device="cpu").advance(progress=False)
for probe in (
    lambda: ox.landscape(run, "pca", 25, samples=8),
    lambda: ox.sharpness(run, samples=8),
):
    print(f"in {seconds(lambda probe=probe: print(probe())):.0f} s")
report("peak memory, GiB", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, at_most=24)
