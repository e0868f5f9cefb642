"""The notebooks, the launcher and the docs."""

import importlib.util
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT

from optexplore.cli.notebooks import SHIPPED, START, copy_notebooks


def tool(name, *arguments, cwd=ROOT):
    program = shutil.which(name, path=Path(sys.executable).parent)
    done = subprocess.run([program, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_notebooks_own_assertions():
    assert "Success" in tool("nbdev-test", "--n-workers", "0")


def test_package_and_notebooks_have_not_drifted(tmp_path):
    def sources(root):
        paths = [*root.glob("optexplore/**/*.py"), *root.glob("nbs/**/*.ipynb")]
        return {
            p.relative_to(root): p.read_text("utf-8")
            for p in paths
            if ".ipynb_checkpoints" not in p.parts
        }

    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    (tmp_path / "optexplore").mkdir()
    for name in ("pyproject.toml", "optexplore/__init__.py"):
        shutil.copy(ROOT / name, tmp_path / name)
    tool("nbdev-clean", cwd=tmp_path)
    tool("nbdev-export", cwd=tmp_path)
    ours, fresh = sources(ROOT), sources(tmp_path)
    drifted = [str(path) for path in {*ours, *fresh} if ours.get(path) != fresh.get(path)]
    assert not drifted, "run `python run.py export`, and delete modules that have no notebook"


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_docs_code_runs_and_links_lead_somewhere(page, tmp_path):
    text = page.read_text("utf-8")
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    if code := "\n".join(re.findall(r"```python\n(.*?)```", text, re.S)):
        (tmp_path / "page.py").write_text(code, "utf-8")
        tool("python", "page.py", cwd=tmp_path)


def test_untouched_notebooks_are_upgraded_and_edited_ones_kept(tmp_path):
    def change(path, text):
        notebook = json.loads(path.read_text("utf-8"))
        notebook["cells"][0]["source"] = text
        path.write_text(json.dumps(notebook))

    shipped, folder = Path(shutil.copytree(SHIPPED, tmp_path / "shipped")), tmp_path / "mine"
    copy_notebooks(folder, shipped)
    change(shipped / START, "second release")
    assert copy_notebooks(folder, shipped) == [] and "second release" in (folder / START).read_text(
        "utf-8"
    )
    change(folder / START, "my edit")
    change(shipped / START, "third release")
    for _ in range(2):
        assert (
            copy_notebooks(folder, shipped) == [START] and "my edit" in (folder / START).read_text()
        )


@pytest.fixture
def launcher(tmp_path):
    for name in ("run.py", "settings.ini", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    spec = importlib.util.spec_from_file_location("launcher", tmp_path / "run.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_a_failed_install_says_so_and_is_retried_and_a_good_one_is_not(launcher, monkeypatch):
    installs, real_call = [], subprocess.call

    def call(command, **options):  # the environment is real; pip fails once and then succeeds
        if "install" not in command:
            return real_call(command, **options)
        installs.append(command)
        return int(len(installs) == 1)

    monkeypatch.setattr(subprocess, "call", call)
    settings = {**launcher.read_settings(), "torch_index": "http://127.0.0.1:9/simple"}
    with pytest.raises(SystemExit, match=r"(?s)Installing torch failed.*run this again"):
        launcher.prepare(settings, tools=False)
    for _ in range(2):
        launcher.prepare(settings, tools=False)
        assert len(installs) == 3 and settings["torch_index"] in installs[1]
    launcher.prepare(settings, tools=True)
    count = len(installs)
    launcher.prepare(settings, tools=False)
    assert len(installs) == count > 3


def test_launcher_settings(launcher):
    ini = launcher.ROOT / "settings.ini"
    ini.write_text("[launcher]\nPort = 9100\nnotebooks = my notes\n", "utf-8-sig")
    (command,) = launcher.commands("lab", ["--no-browser"], launcher.read_settings())
    assert command[2:] == [str(launcher.ROOT / "my notes"), "--port=9100", "--no-browser"]
    (command,) = launcher.commands("lab", ["--port", "1"], launcher.read_settings())
    assert command[3:] == ["--port", "1"]
    for text, message in (("port = high", "port = high"), ("prot = 1", "no setting 'prot'")):
        ini.write_text(f"[launcher]\n{text}\n")
        with pytest.raises(SystemExit, match=message):
            launcher.read_settings()
