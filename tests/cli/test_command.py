"""`optexplore record` and `optexplore diagnose`, on scripts that know nothing of them."""

import json
import os
import shutil
import signal
import stat
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from helpers import refuses
from recording.loops import alike, bits, loss_fn, mlp, recorded

import optexplore as ox
from optexplore.cli.main import main

MODEL = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        hidden = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1)
        self.layers = nn.Sequential(*hidden, nn.Linear(8, 1))

    def forward(self, x):
        return self.layers(x).squeeze(1)
"""
TRAIN = """
import copy, os, pickle, signal, sys
import safetensors.torch, torch
from nets import Net

torch.manual_seed(0)
x, model = torch.randn(96, 4), Net()
opt = torch.optim.Adam(model.parameters(), 0.01)
rows = torch.utils.data.TensorDataset(x, x.sum(1))
for x, y in torch.utils.data.DataLoader(rows, 8, shuffle=True, num_workers=1):
    opt.zero_grad()
    (loss := (model(x) - y).square().mean()).backward()
    opt.step()
    print(__name__, sys.argv, loss.item(), len(pickle.dumps([copy.deepcopy(model), opt.defaults])))
heavy = {"IPython", "ipywidgets", "pandas", "plotly", "scipy"}
print(sorted(heavy & sys.modules.keys()), flush=True)
safetensors.torch.save_file(model.state_dict(), "end.safetensors")
exec(sys.argv[-1])
"""


def python(folder, *words, **options):
    command = [sys.executable, *words]
    return subprocess.Popen(command, cwd=folder, text=True, stdout=-1, stderr=-1, **options)


def ended(process):
    return *process.communicate(timeout=120), process.returncode


@pytest.mark.parametrize(
    ("ending", "status"),
    [("sys.exit(0)", "finished"), ("1 / 0", "stopped"), ("signal.raise_signal(2)", "stopped")],
)
def test_a_script_runs_as_it_would_and_replays_without_its_files(tmp_path, ending, status):
    (tmp_path / "nets.py").write_text(MODEL)
    (tmp_path / "train.py").write_text(TRAIN)
    words = "train.py", "--to", "-h", ending
    theirs = ended(python(tmp_path, *words))
    secret = {**os.environ, "A_TOKEN": "never-stored"}
    out, errors, code = ended(python(tmp_path, "-m", "optexplore", "record", *words, env=secret))
    ours = [line for line in errors.splitlines() if line.startswith(("Record", "To see"))]
    assert (out, [line for line in errors.splitlines() if line not in ours], code) == (
        theirs[0],
        theirs[1].splitlines(),
        theirs[2],
    )
    assert out.endswith("[]\n") and "GB" in ours[0] and "runs/train-1" in ours[-1]
    for file in tmp_path.glob("*.py"):
        file.unlink()
    past = ox.load_recording(folder := tmp_path / "runs/train-1")
    truth = safetensors.torch.load_file(tmp_path / "end.safetensors")
    assert past.status == status and bits(past.replay().model) == bits(*truth.values())
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700 and (folder / ".gitignore").exists()
    assert not any(b"never-stored" in file.read_bytes() for file in folder.rglob("*.*"))


def test_a_module_that_is_killed(tmp_path):
    (tmp_path / "nets.py").write_text(MODEL)
    (tmp_path / "train.py").write_text(TRAIN)
    ending = "import time; time.sleep(2); signal.raise_signal(9)"
    process = python(tmp_path, "-m", "optexplore", "record", "--to", "x", "-m", "train", ending)
    assert ended(process)[2] == -signal.SIGKILL
    assert (run := ox.load_recording(tmp_path / "x").replay()).exact and run.step == 12


DDP = """
import os, sys, safetensors.torch, torch
from nets import Net

rank = int(os.environ["RANK"])
torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
torch.manual_seed(rank)
model = torch.nn.parallel.DistributedDataParallel(Net())
opt = torch.optim.Adam(model.parameters(), float(sys.argv[1]), eps=1e-3)
for x in torch.randn(10, 2, 8, 4):
    with model.no_sync():
        (model(x[0]) - x[0].sum(1)).square().mean().backward()
    (loss := (model(x[1]) - x[1].sum(1)).square().mean()).backward()
    torch.distributed.all_reduce(loss.detach())
    opt.step()
    opt.zero_grad()
if rank == 0:
    safetensors.torch.save_file(model.module.state_dict(), sys.argv[1])
torch.distributed.destroy_process_group()
"""


def test_two_processes(tmp_path):
    (tmp_path / "nets.py").write_text(MODEL)
    (tmp_path / "train.py").write_text(DDP)
    # As torchrun starts them, but meeting at a file, so that no port is public.
    job = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    for rate, before in {"0.02": ["-m", "optexplore", "record", "--to", "x"], "0.01": []}.items():
        words = *before, "train.py", rate, tmp_path / f"store-{rate}"
        processes = [python(tmp_path, *words, env=job | {"RANK": rank}) for rank in "01"]
        assert [ended(each)[2] for each in processes] == [0, 0]
    run = ox.load_recording(tmp_path / "x").replay()
    for rate, each in {"0.02": run, "0.01": run.fork(at=0, lr_scale=0.5).advance()}.items():
        torch.testing.assert_close(
            each.model.state_dict(), safetensors.torch.load_file(tmp_path / rate)
        )
    assert run.exact


def test_an_action_that_reaches_an_environment_through_other_files(tmp_path):
    (tmp_path / "agent.py").write_text(
        "import torch\n"
        "opt = torch.optim.Adam((net := torch.nn.Linear(1, 1)).parameters())\n"
        "def act(state):\n    return net(torch.tensor([state])).item()\n"
        "def learn(memory):\n"
        "    opt.zero_grad()\n    net(torch.tensor([memory[-1]])).backward()\n    opt.step()\n"
    )
    (tmp_path / "main.py").write_text(
        "import agent, types\n"
        "env, memory = types.SimpleNamespace(step=abs), [1.0]\n"
        "for _ in range(5):\n"
        "    memory += [env.step(agent.act(memory[-1]))]\n    agent.learn(memory)\n"
    )
    ended(python(tmp_path, "-m", "optexplore", "record", "--to", "x", "main.py"))
    (text,) = ox.load_recording(tmp_path / "x").events.text
    assert "agent.py:4" in text and "main.py:4" in text and "frozen" in text


def test_stored_code_runs_only_when_it_is_trusted(tmp_path, monkeypatch, capsys):
    model, past = recorded(tmp_path / "mine")
    changed = shutil.copytree(past.path, tmp_path / "changed")
    assert ox.load_recording(changed).replay().exact
    (file,) = changed.rglob("*.steps")
    content = bytearray(file.read_bytes())
    content[40] ^= 1  # of its signature
    file.write_bytes(content)
    with refuses("trust=True"):
        ox.load_recording(changed).replay()
    monkeypatch.setenv("OPTEXPLORE_HOME", str(tmp_path / "a colleague"))
    with monkeypatch.context() as patch:
        patch.setattr("optexplore.recorder.pickles.load", None)
        with refuses("trust=True"):
            past.replay()
        assert alike(past.replay(mlp(), loss_fn).model, model)
        with pytest.raises(SystemExit):
            main(["diagnose", str(past.path)])
        assert "--trust" in capsys.readouterr().err
    assert alike(past.replay(trust=True).model, model)


def test_diagnose_names_a_fault_and_ends_with_1(tmp_path, capsys):
    recorded(tmp_path, 60, make=lambda model: torch.optim.Adam(model[0].parameters(), 0.01))
    with pytest.raises(SystemExit) as ending:
        main(["diagnose", str(tmp_path), "--seconds", "5", "--html", str(tmp_path / "x.html")])
    assert ending.value.code == 1 and "3.weight" in capsys.readouterr().out
    assert "leaves out the training examples" in (tmp_path / "x.html").read_text("utf-8")


FORGETFUL = """
import sys, torch
torch.manual_seed(0)
password = "not to be stored"

class Net(torch.nn.Linear):
    def forward(self, x):
        print("forward")
        return super().forward(x).softmax(1) if "twice" in sys.argv else super().forward(x)

model, x = Net(4, 3), torch.randn(200, 4)
opt = torch.optim.Adam(model.parameters(), 0.1)
for step in range(int(sys.argv[1])):
    opt.zero_grad()
    torch.nn.functional.cross_entropy(model(x), x[:, :3].argmax(1)).backward()
    opt.step()
"""


@pytest.mark.parametrize(("steps", "twice", "status"), [(60, 0, 0), (60, 1, 1), (5, 0, 3)])
def test_diagnose_points_into_a_deleted_script(tmp_path, capsys, steps, twice, status):
    script, folder = tmp_path / "train.py", tmp_path / "run"
    script.write_text(FORGETFUL.replace('"twice" in sys.argv', str(twice)))
    command = [sys.executable, "-m", "optexplore", "record", "--to", folder, script, str(steps)]
    subprocess.run(command, check=True, capture_output=True)
    script.unlink()
    with pytest.raises(SystemExit) as ending:
        main(["diagnose", str(folder), "--json", "--html", str(tmp_path / "x.html"), "--examples"])
    page = (tmp_path / "x.html").read_text("utf-8")
    assert "may hold training examples" in page and "not to be stored" not in page
    told = json.loads(capsys.readouterr().out)
    assert (ending.value.code, len(told["findings"])) == (status, twice)
    assert told["verdict"] == {0: "healthy", 1: "faulty", 3: "undecided"}[status]
    for found in told["findings"]:
        assert (found["cause"], found["file"], found["line"]) == ("double-softmax", str(script), 9)
        assert "<mark><span>9</span><code>return super()" in page and str(tmp_path) not in page
        assert "softmax(1) if" in repr(ox.diagnose(ox.load_recording(folder)))
    assert not any(b"not to be" in p.read_bytes() for p in folder.rglob("*") if p.is_file())


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("record", "Give the script"),
        ("record no.py", "no script no.py"),
        ("diagnose no", "nothing at"),
        ("diagnose no --examples", "give --html"),
    ],
)
def test_bad_commands(capsys, words, cause):
    with pytest.raises(SystemExit) as ending:
        main(words.split())
    assert ending.value.code == 2 and cause in capsys.readouterr().err
