"""The fine-tuning example, on a tiny model of the same class."""

import runpy

import peft
import pytest
import safetensors.torch
import torch
import transformers
from helpers import ROOT


@pytest.mark.filterwarnings("error::UserWarning")
def test_lora(tmp_path, monkeypatch):
    def base():
        torch.manual_seed(0)
        sizes = {"vocab_size": 128, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32}
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()

    def encode(text):
        return list(text[::4].encode("ascii", "replace"))

    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(ROOT / "examples/lora.py")
    made = example["main"](base(), encode, steps=12, seeds=1, samples=8)
    run, land = made["run"], made["landscape"]
    assert made["gap"] < 1e-5 and run.evaluate()["loss"] < made["before"]
    assert made["fork"].history.equals(run.history) and land.loss.max() > land.loss.min()

    fresh = example["make_task"](base(), encode).model
    adapter = safetensors.torch.load_file("lora.safetensors")
    assert len(adapter) == len(peft.get_peft_model_state_dict(fresh)) == 2
    fresh.load_state_dict(adapter, strict=False)
    batch = example["padded"](run.task.valid.dataset)
    assert fresh(**batch).loss.item() == pytest.approx(run.evaluate()["loss"], rel=1e-5)
