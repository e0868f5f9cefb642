"""`%%explore` runs a cell as it stands, and can hand a branch back to the cell's own objects."""

import copy
import sys

import pytest
import torch
from helpers import refuses, settle
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from recording.loops import alike, batches, loss_fn, mlp

import optexplore as ox
from optexplore.recording.handover import load_into, rates_of, state_of_run

CELL = """
for step, batch in enumerate(data):
    if step == 12:
        raise KeyboardInterrupt
    opt.zero_grad()
    loss_fn(model, batch).backward()
    opt.step()
"""


def train(model, opt, data):
    for batch in data:
        opt.zero_grad(), loss_fn(model, batch).backward(), opt.step()
    return model


def test_a_cell_keeps_its_bits_its_errors_and_its_value(monkeypatch, tmp_path):
    monkeypatch.setenv("OPTEXPLORE_HOME", str(tmp_path))
    monkeypatch.setattr("optexplore.dashboards.magic.display", lambda board: None)
    model, data = mlp(), list(batches(20))
    twin, opt = copy.deepcopy(model), torch.optim.Adam(model.parameters(), 0.01)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # a shell replaces it
    shell = InteractiveShell(user_ns={"model": model, "opt": opt, "data": data, "loss_fn": loss_fn})
    ox.load_ipython_extension(shell)
    torch.manual_seed(1)
    with pytest.raises(KeyboardInterrupt) as caught:
        shell.run_cell_magic("explore", "first", CELL)
    assert caught.traceback[-1].lineno + 1 == 5  # as the editor numbers it
    after = torch.rand(1)
    torch.manual_seed(1)
    train(twin, torch.optim.Adam(twin.parameters(), 0.01), data[:12])
    assert alike(model, twin) and after == torch.rand(1)
    first = shell.user_ns["first"]
    assert settle(first).status == "interrupted" and not first.problem.text
    first.rewind(0)
    first.load(), first.load()
    assert not opt.state and not alike(model, twin)
    first.loaded.button.click()
    assert alike(model, twin) and opt.state[model[0].weight]["step"] == 12
    first.load()
    train(model, opt, data[:1])
    first.loaded.button.click()  # too late: it would throw that step away
    assert opt.state[model[0].weight]["step"] == 1 and not first.loaded.text
    first.close()
    assert shell.run_cell_magic("explore", "second", "x = 3\nx + 1") == 4
    second = shell.user_ns["second"]
    assert second.branches == ["this run", "last run"]
    second.select(1)
    with refuses("latest run"):
        second.load()
    second.close()
    for line in ("--too x", "--budget-gb lots", "a-b"):
        with pytest.raises(UsageError):
            shell.run_cell_magic("explore", line, "1")


def test_a_branch_at_the_end_is_loaded_with_the_rate_that_comes_next(tmp_path):
    opt = torch.optim.SGD((model := mlp()).parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(opt, 4, 0.1)
    with ox.record(folder=tmp_path, steer=True) as rec:
        for batch in batches(8):
            train(model, opt, [batch]), scheduler.step()
    run, final = ox.load_recording(tmp_path).replay(), rates_of(rec.objects)
    for scale in (1, 0.5, 0.5):
        load_into(rec.objects, state_of_run(run.fork(2, lr_scale=scale).advance()), final)
        assert opt.param_groups[0]["lr"] == pytest.approx(0.001 * scale)


@pytest.mark.parametrize(
    "make",
    [
        lambda model, lr: torch.optim.AdamW(model.parameters(), lr),
        lambda model, lr: ox.AdamW(lr=lr).build(model),
        lambda model, lr: ox.Lion(lr=lr).build(model),
        lambda model, lr: ox.Muon(lr=lr).build(model),
    ],
)
def test_training_on_from_a_loaded_branch_is_training_that_branch(tmp_path, make):
    def begin(rate):
        torch.manual_seed(0)
        return (model := mlp().eval()), make(model, rate)

    data, (model, opt) = list(batches(16)), begin(0.02)
    with ox.record(folder=tmp_path, steer=True) as rec:
        train(model, opt, data[:10])
    fork = ox.load_recording(tmp_path).replay().fork(at=0, lr_scale=0.5).advance()
    undo = load_into(rec.objects, state_of_run(fork), rates_of(rec.objects))
    assert alike(train(model, opt, data[10:]), train(*begin(0.01), data))
    undo()
    assert alike(train(model, opt, data[10:]), train(*begin(0.02), data))
