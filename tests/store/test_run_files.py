import json
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import pytest
import pytorch_optimizer
import safetensors.torch
import torch
from helpers import BUILT_IN, DATA, refuses, weights
from tasks import Awkward, X, Y, awkward_run, awkward_task

import optexplore as ox
from optexplore.runs.trainer import Trainer
from optexplore.worker.autosave import Autosave
from optexplore.worker.branches import RunBranch


@pytest.mark.parametrize("name", [*BUILT_IN, torch.optim.LBFGS, pytorch_optimizer.MADGRAD])
def test_a_loaded_run_continues_and_rewinds_bit_for_bit(name, tmp_path):
    run = awkward_run(ox.optimizer(name, lr=0.01), 20).advance(4).set(clip_norm=0.3).advance(5)
    run.save(tmp_path / "run")
    loaded = ox.Run.load(tmp_path / "run", awkward_task(), run.config, device="cpu")
    run.advance()
    for twin in (loaded.fork(at=2).advance(), loaded.advance()):
        assert torch.equal(weights(twin.model), weights(run.model))
        assert twin.history.equals(run.history) and twin.layers.equals(run.layers)


@pytest.mark.parametrize("autosaved", [False, True])
def test_a_fork_near_a_loaded_runs_end_replays_few_steps(autosaved, tmp_path, monkeypatch):
    run = ox.Run("spirals", "adam", 500, device="cpu")
    branches, autosave = [RunBranch(run)], Autosave(run.task, tmp_path)
    for rate in (0.03, 0.02, 0.01, 0.005, 0.002):
        run.set(lr=rate).advance(100).timeline.snapshot()
        autosave.note(branches, 0)
        autosave.save([run])
    run.save(tmp_path / "run")
    loaded = ox.Run.load(autosave.folder if autosaved else tmp_path / "run", device="cpu")
    truth, taken, step = run.fork(at=340).advance(), [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self, at: taken.append(at) or step(self, at))
    fork = loaded.fork(at=340)
    assert len(taken) <= 150 and len(list(autosave.folder.rglob("*-2.safetensors"))) < 6
    assert torch.equal(weights(fork.advance().model), weights(truth.model))


def test_a_saved_run_is_readable_without_us_and_its_script_runs(tmp_path):
    run = (
        ox.Run(ox.task("spirals", hidden=8), "adam", 20, device="cpu")
        .advance(9)
        .set(lr=0.1)
        .advance()
    )
    run.save(tmp_path / "run")
    with zipfile.ZipFile(tmp_path / "run") as archive:
        archive.extractall(tmp_path / "folder")
    branch = tmp_path / "folder/rank-0/branch-001"
    start = json.loads((branch / "events.jsonl").read_text().splitlines()[0])
    assert start["environment"]["torch"] == torch.__version__
    tensors = safetensors.torch.load_file(branch / "000000020.safetensors")
    assert torch.equal(tensors["0.weight"], run.model[0].weight)
    moments = run.optimizer.state[run.model[0].weight]
    assert torch.equal(tensors["optimizer/0.weight/exp_avg"], moments["exp_avg"])

    past = ox.load_recording(tmp_path / "folder")  # it is the folder that a recording has
    pd.testing.assert_frame_equal(past.history, run.history)
    pd.testing.assert_frame_equal(past.layers, run.layers)
    assert (past.status, past.edits) == ("saved", run.edits)
    with refuses("ox.Run.load"):
        past.replay()
    assert ox.Run.load(tmp_path / "folder", device="cpu").history.equals(run.history)
    script = (
        ox.Run.load(tmp_path / "run", device="cpu").to_script() + "print(run.history.loss.tolist())"
    )
    output = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert output.stdout.splitlines()[-1] == str(run.history.loss.tolist())


@pytest.mark.filterwarnings("ignore:.*(bit for bit|differs from)")
def test_released_format_loads():
    run = ox.Run.load(DATA / "saved/run-v1.oxrun", device="cpu")
    assert (run.step, run.steps, run.config.name, len(run.edits), len(run.layers)) == (
        30,
        60,
        "sgd",
        2,
        18,
    )
    replayed = run.fork(at=0).advance(30)
    torch.testing.assert_close(weights(replayed.model), weights(run.model), atol=1e-3, rtol=0)
    assert run.advance().status == "finished"


def test_a_kill_during_a_save_leaves_the_earlier_one(tmp_path):
    ox.Run("spirals", "sgd", 9).advance(3).save(tmp_path / "run")
    code = f"""
import os, safetensors.torch, optexplore as ox
safetensors.torch.save = lambda *tensors: os._exit(9)  # after the other members are written
ox.Run("spirals", "sgd", 9).advance().save({str(tmp_path / "run")!r})
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 9
    assert ox.Run.load(tmp_path / "run").step == 3


LOG = "rank-0/branch-001/events.jsonl"


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members, path):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def events_of(path):
    return list(map(json.loads, members_of(path)[LOG].splitlines()))


def rewritten(path, **changes):
    """A copy of a saved run, with some fields of its header or its log changed."""
    members, (start, *middle, reached) = members_of(path), events_of(path)
    header = json.loads(members["recording.json"])
    for part in (header, start, reached):
        part.update({key: value for key, value in changes.items() if key in part})
    if "edits" in changes:
        middle = [event for event in middle if event["kind"] != "edit"]
        middle += [{"kind": "edit", **edit} for edit in changes["edits"]]
    members["recording.json"] = json.dumps(header)
    members[LOG] = "".join(json.dumps(event) + "\n" for event in (start, *middle, reached))
    return zipped(members, path.with_name("changed"))


def test_damaged_newer_and_mismatched_files_are_named(tmp_path):
    path = tmp_path / "run"
    awkward_run().advance(8).save(path)
    with refuses("Pass it"):
        ox.Run.load(path)
    with refuses("other data"):
        ox.Run.load(path, ox.Task(Awkward, (X, Y), batch_size=8))
    with refuses("another model"):
        ox.Run.load(path, ox.Task(torch.nn.Linear(4, 2), awkward_task().train))
    with refuses("newer"):
        ox.Run.load(rewritten(path, version=99), awkward_task())
    with refuses("optimizer 'mine'"):
        ox.Run.load(rewritten(path, optimizer={"name": "mine"}), awkward_task())
    for key in ("task", "setup", "ends", "optimizer"):
        with refuses("damaged"):
            ox.Run.load(rewritten(path, **{key: 5}), awkward_task())
    members = members_of(path)
    for name in members:
        rest = {key: content for key, content in members.items() if key != name}
        with refuses("damaged|no saved run"):
            ox.Run.load(zipped(rest, tmp_path / "part"), awkward_task())
    with refuses("is a recording"):
        ox.Run.load(DATA / "saved/recording-v2")
    whole = path.read_bytes()
    for content in (b"", whole[:-30], whole[:-600] + bytes([whole[-600] ^ 1]) + whole[-599:]):
        path.write_bytes(content)
        with refuses("damaged"):
            ox.Run.load(path, awkward_task())
    with refuses("Could not read"):
        ox.Run.load(tmp_path / "absent")
    with refuses("Could not write"):
        awkward_run().save(tmp_path)


def test_an_older_file_that_is_damaged_or_too_new_is_named(tmp_path):
    members = members_of(DATA / "saved/run-v3.oxrun")
    record = json.loads(members["run.json"])
    broken = [{key: 5} for key in ("edits", "setup", "config", "ends", "optimizer")]
    broken += [{"optimizer": state} for state in (None, {"dict": []}, {"tensor": "absent"})]
    for change in (*broken, {"extra": [1, 2]}, {"step": 20}, {"version": 99}):
        path = zipped(members | {"run.json": json.dumps(record | change)}, tmp_path / "old")
        with refuses("newer" if "version" in change else "is damaged"):
            ox.Run.load(path, awkward_task())


def test_buffers_with_odd_strides_or_no_elements_are_saved(tmp_path):
    def model():
        layer = torch.nn.Linear(4, 2)
        layer.register_buffer("column", torch.ones(1, 3)[:, 0])
        layer.register_buffer("nothing", torch.from_numpy(np.empty(0)))
        return layer

    task = ox.Task(model, (X, Y))
    ox.Run(task, "sgd", 4, device="cpu").advance(2).save(tmp_path / "run")
    assert ox.Run.load(tmp_path / "run", task, device="cpu").model.column.tolist() == [1]


@pytest.mark.parametrize("stated", [None, 5000])
def test_a_small_file_cannot_unpack_to_a_huge_one(tmp_path, stated):
    run = ox.Run("spirals", steps=3, device="cpu").advance()
    run.save(tmp_path / "run")

    def zipped_again(megabytes):
        with (
            zipfile.ZipFile(tmp_path / "run") as old,
            zipfile.ZipFile(tmp_path / "new", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as new,
        ):
            *names, last = old.namelist()
            for name in names:
                new.writestr(name, old.read(name))
            new.writestr(last, old.read(last) + bytes(megabytes << 20))
            if megabytes and stated:
                new.getinfo(last).file_size = stated
        return tmp_path / "new"

    assert ox.Run.load(zipped_again(0), device="cpu").history.equals(run.history)
    huge = zipped_again(64)
    tracemalloc.start()
    try:
        with pytest.raises(ox.OptexploreError, match="CRC" if stated else "would unpack to 67,"):
            ox.Run.load(huge)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()
