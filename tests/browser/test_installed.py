"""The package as a stranger gets it: in a new environment, away from the checkout."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT

from browser.lab import browse, serve, wait_for

pytestmark = [pytest.mark.browser, pytest.mark.install]


def call(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


def test_an_installed_copy_runs_the_readme_and_opens_the_dashboard(tmp_path, monkeypatch):
    """A wheel by default. Set OPTEXPLORE_INSTALL to try another source, such as git+file://..."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    source = os.environ.get("OPTEXPLORE_INSTALL")
    if source is None:
        project = tmp_path / "project"
        shutil.copytree(ROOT / "optexplore", project / "optexplore")
        for name in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, project)
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", project, cwd=tmp_path)
        (source,) = tmp_path.glob("*.whl")
    call(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    programs = tmp_path / "env" / ("Scripts" if os.name == "nt" else "bin")
    # Unpacking torch again would take most of the time, and test nothing of ours.
    (packages,) = (tmp_path / "env").rglob("site-packages")
    for name in {file.parts[0] for file in importlib.metadata.files("torch")} - {".."}:
        (packages / name).symlink_to(Path(torch.__file__).parent.with_name(name))
    call(
        programs / "pip",
        "install",
        "--no-compile",
        "-c",
        ROOT / "constraints.txt",
        source,
        cwd=tmp_path,
    )
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    call(programs / "python", "-c", "\n".join(examples), cwd=tmp_path)
    with (
        serve([programs / "optexplore", "lab"], tmp_path, tmp_path) as (_, url),
        browse(url) as lab,
    ):
        assert len(lab.drawn("paths")) == 4
        lab.page.get_by_role("tab", name="Live training").click()
        wait_for(lambda: lab.step() > 20)
        assert lab.errors == []
    assert len(list(tmp_path.glob("optexplore-notebooks/lessons/*.ipynb"))) == 12
    shutil.rmtree(tmp_path / "env")  # it is large
