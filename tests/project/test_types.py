"""What an editor or a type checker tells someone who uses the package."""

import re
import subprocess
import sys

import pytest
from helpers import ROOT

pytestmark = pytest.mark.slow

WRONG = """
ox.Runn
ox.Run("spirals", steps="many")
ox.Run("spirals", precision="fp8")
ox.Run("spirals").advance().histroy
ox.Run("spirals").fork(at=1).evaluate()["loss"].upper()
ox.AdamW(lr="fast")
ox.AdamW(learning_rate=0.1)
ox.AdamW(schedule=3)
ox.AdamW().build(torch.nn.Linear(1, 1)).config.momentum
ox.sweep("spirals").bset
ox.race("ravine", 3)
ox.sharpness(3.0)
ox.landscape("spirals").los
ox.LiveTraining().worker.call("play", True)
ox.LiveTraining().ask(Session.play, "yes")
ox.Arena().ask(Session.play, True)
""".strip().splitlines()
RIGHT = """
config = ox.AdamW(lr=0.1, schedule="cosine", groups=[ox.Group("head", lr_mult=10)])
ox.SGD(schedule=ox.MultiStep(milestones=[30, 60]), schedules={"momentum": ox.Cosine()})
assert_type(config.schedule, ox.Schedule)
assert_type(config.replace(lr=1.0), ox.AdamW)
opt: ox.Optimizer = config.build(torch.nn.Linear(1, 1))
assert_type(ox.Run("spirals", torch.optim.LBFGS).advance().evaluate(), dict[str, float])
assert_type(ox.compare("spirals", ["sgd", config]).winner, str | None)
assert_type(ox.LiveTraining().ask(Session.script).result(), str)
ox.landscape([ox.Run("spirals"), ox.Run("spirals")], "pca")
ox.Task(torch.nn.Linear(1, 2), (torch.ones(2, 1), torch.ones(2)), metrics={"one": lambda o, t: 1})
""".strip().splitlines()
HEAD = """
from typing import assert_type
import torch
import optexplore as ox
from optexplore.worker.session import Session
""".strip().splitlines()


def errors(*paths):
    command = [sys.executable, "-m", "mypy", *paths]
    said = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert re.search(r"^(Success|Found \d+ errors? in .*checked)", said, re.M), said
    return re.findall(r"^\S*?(\w+)\.py:(\d+): error: (.*)", said, re.M)


def test_slips_are_type_errors_and_proper_use_is_not(tmp_path):
    lines = [*HEAD, *WRONG, *RIGHT]
    (tmp_path / "user.py").write_text("\n".join(lines))
    (tmp_path / "readme.py").write_text(
        "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S))
    )
    found = errors(tmp_path / "user.py", tmp_path / "readme.py")
    assert {lines[int(n) - 1] if f == "user" else why for f, n, why in found} == set(WRONG), found
