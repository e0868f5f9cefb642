"""A run keeps the arithmetic that it began with: compiled, packed, or as its rule is written."""

import numpy as np
import pytest
import torch
from helpers import DATA, weights
from tasks import awkward_run, awkward_task

import optexplore as ox
from store.test_run_files import rewritten


@pytest.mark.filterwarnings("error:.*not exact")
@pytest.mark.parametrize("name", ["adan", "lamb", "adagrad"])
def test_a_run_saved_before_packs_replays_to_the_bit(name, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("optexplore.optim.wrapper.Packer", lambda *_: None)
        old = awkward_run(ox.optimizer(name, lr=0.02, weight_decay=0.1)).advance()
        old.save(tmp_path / "new")
    older = rewritten(tmp_path / "new", setup=vars(old.setup) | {"packed": False})
    ox.Run.load(older, awkward_task(), device="cpu").save(tmp_path / "again")
    again = ox.Run.load(tmp_path / "again", awkward_task(), device="cpu").fork(at=2).advance()
    assert again.exact and torch.equal(weights(again.model), weights(old.model))
    assert not torch.equal(weights(awkward_run(old.config).advance().model), weights(old.model))


@pytest.mark.filterwarnings("error:.*not exact", "ignore:.*bit for bit", "ignore:The data of")
@pytest.mark.parametrize("name", ["run-v3", "run-folder-v2"])
def test_the_samples_of_later_versions_open(name):
    run = ox.Run.load(DATA / f"saved/{name}.oxrun", awkward_task(), device="cpu")
    truth = awkward_run(ox.Adan(lr=0.01)).advance(6)
    assert run.setup == truth.setup
    np.testing.assert_allclose(*(each.advance(3).history.loss for each in (run, truth)), rtol=1e-3)


@pytest.mark.filterwarnings("ignore:.*not exact", "ignore:.*bit for bit", "ignore:The data of")
def test_an_older_run_of_prodigy_rounds_as_its_rule_is_written(monkeypatch):
    run = ox.Run.load(DATA / "saved/prodigy-v4.oxrun", awkward_task(), device="cpu")
    again, packed = run.fork(at=0).advance(12), awkward_run(run.config).advance(12)
    monkeypatch.setattr("optexplore.optim.wrapper.Packer", lambda *_: None)
    assert torch.equal(weights(again.model), weights(awkward_run(run.config).advance(12).model))
    assert not torch.equal(weights(again.model), weights(packed.model))


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*not exact")
def test_a_compiled_run_has_the_same_dropout_and_rewinds_exactly(tmp_path):
    from torch._dynamo.utils import counters

    def graphs():
        return counters["stats"]["unique_graphs"]

    config, before = ox.AdaBelief(lr=0.01, schedule="cosine", clip_norm=1), graphs()
    run = awkward_run(config, compile=True).advance(12)
    compiled = graphs()
    run.set(lr=0.003, beta1=0.8).advance()
    plain = awkward_run(config).advance(12).set(lr=0.003, beta1=0.8).advance()
    np.testing.assert_allclose(run.history.loss, plain.history.loss, rtol=1e-3)
    twin = run.fork(at=1).advance()
    assert torch.equal(weights(twin.model), weights(run.model))
    assert graphs() == compiled >= before + 2 and "compile=True" in run.to_script()
    run.save(tmp_path / "run")
    loaded = ox.Run.load(tmp_path / "run", run.task, device="cpu").fork(at=5).advance()
    assert loaded.setup.compile and torch.equal(weights(loaded.model), weights(run.model))
