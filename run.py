"""Set up optexplore in an environment of its own, and run it. Needs only Python 3.11 or newer.

python run.py lab [flags]    open the dashboards; flags go to JupyterLab
python run.py test [flags]   run the quick tests on every core; flags, such as -m slow, go to pytest
python run.py try NOTEBOOK   export one notebook, and run its examples and its folder's tests
python run.py check          run ruff, mypy and import-linter
python run.py export         format and clean the notebooks, and export the package
python run.py docs           build the API site in _site; needs Quarto
python run.py doctor         report versions and devices, and check the widgets
python run.py gpu [flags]    run the GPU tests and benchmark, and write gpu-report.txt
"""

import configparser
import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
DEFAULTS = {"environment": ".venv", "torch_index": "", "notebooks": "workspace", "port": "8888"}
# fastai asks for torchvision and spacy, which are large and which its training loop does not use.
WITHOUT_DEPENDENCIES = ["fastai", "fastdownload", "fastprogress", "fasttransform"]
QUICK_TESTS = ["pytest", "--numprocesses=logical", "--dist=worksteal", "-m", "not slow"]


def read_settings() -> "dict[str, str]":
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=("#", ";"))
    try:
        parser.read(ROOT / "settings.ini", encoding="utf-8-sig")
    except (configparser.Error, UnicodeError) as error:
        sys.exit(f"settings.ini cannot be read: {error}")
    given = dict(parser["launcher"]) if parser.has_section("launcher") else {}
    for name in given.keys() - DEFAULTS.keys():
        sys.exit(f"settings.ini has no setting {name!r}. It has: {', '.join(DEFAULTS)}.")
    settings = {name: given.get(name) or default for name, default in DEFAULTS.items()}
    if not settings["port"].isdecimal() or int(settings["port"]) > 65535:
        sys.exit(f"settings.ini: port = {settings['port']} should be a number up to 65535.")
    return settings


def install_step(what: str, *command: "str | Path") -> None:
    print(f"{what}...", flush=True)
    try:
        code = subprocess.call(command, cwd=ROOT)
    except OSError as error:
        print(error, file=sys.stderr)
        code = 1
    if code:
        sys.exit(
            f"\n{what} failed; the reason is above. The command was:\n"
            f"  {' '.join(map(str, command))}\n"
            "Once that is fixed, run this again. It carries on from here."
        )


def prepare(settings: "dict[str, str]", tools: bool) -> Path:
    """Install whatever is missing, and return the folder of the environment's programs."""
    home = ROOT / Path(settings["environment"]).expanduser()
    programs = home / ("Scripts" if os.name == "nt" else "bin")
    # The stamp is written last, so an install that fails or is interrupted is tried again.
    wanted = hashlib.sha256(f"{ROOT} {settings['torch_index']}".encode())
    for name in ("pyproject.toml", "constraints.txt"):
        wanted.update((ROOT / name).read_bytes())
    stamp = home / "optexplore-installed.txt"
    have = stamp.read_text().split() if stamp.exists() else []
    needed = [wanted.hexdigest(), *["tools"] * tools]
    usable = all(any(p.exists() for p in programs.glob(f"{name}*")) for name in ("python", "pip"))
    if usable and set(needed) <= set(have):
        return programs

    if not usable:
        install_step(f"Creating an environment in {home}", sys.executable, "-m", "venv", home)
    pip = (programs / "python", "-m", "pip", "install", "--constraint", "constraints.txt")
    if settings["torch_index"]:
        install_step("Installing torch", *pip, "--index-url", settings["torch_index"], "torch")
    project = ".[dev]" if tools else "."
    install_step("Installing optexplore (a few minutes, once)", *pip, "--editable", project)
    if tools:
        install_step("Installing fastai for the tests", *pip, "--no-deps", *WITHOUT_DEPENDENCIES)
    stamp.write_text("\n".join(needed))
    return programs


def commands_to_try(flags: "list[str]") -> "list[list[str]]":
    notebook = Path(flags[0] if flags else "").resolve()
    if not (notebook.is_file() and notebook.is_relative_to(ROOT / "nbs")):
        sys.exit("Name a notebook under nbs/, as in: python run.py try nbs/optim/groups.ipynb")
    tests, path = ROOT / "tests" / notebook.relative_to(ROOT / "nbs").parts[0], str(notebook)
    steps = [["ruff", "format", path], ["nbdev-clean", "--fname", path], ["nb-export", path]]
    steps.append(["nbdev-test", "--n-workers", "0", path])
    return [*steps, [*QUICK_TESTS, str(tests), *flags[1:]]] if tests.is_dir() else steps


def commands(name: str, flags: "list[str]", settings: "dict[str, str]") -> "list[list[str]]":
    """The programs that a launcher command runs, in order."""
    if name == "try":
        return commands_to_try(flags)
    folder = str(ROOT / Path(settings["notebooks"]).expanduser())
    has_port = any(flag.partition("=")[0] in ("--port", "--ServerApp.port") for flag in flags)
    port = [] if has_port else [f"--port={settings['port']}"]
    return {
        "lab": [["optexplore", "lab", folder, *port, *flags]],
        "test": [[*QUICK_TESTS, *flags]],
        "check": [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]],
        "export": [["ruff", "format"], ["nbdev-clean"], ["nbdev-export"]],
        "docs": [["python", "docs/build_site.py"]],
        "doctor": [["optexplore", "doctor"]],
        "gpu": [["python", "benchmarks/gpu_report.py", *flags]],
    }.get(name, [])


def main(words: "list[str]") -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"optexplore needs Python 3.11 or newer, and this is {sys.version.split()[0]}.")
    settings = read_settings()
    steps = commands(words[0], words[1:], settings) if words else []
    if not steps:
        print(__doc__)
        return 0 if words[:1] in (["-h"], ["--help"]) else 2
    programs = prepare(settings, tools=words[0] not in ("lab", "doctor"))
    os.environ["PATH"] = os.pathsep.join([str(programs), os.environ.get("PATH", "")])
    if words[0] in ("test", "try"):  # a process for each core is quicker than torch's threads
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.chdir(ROOT)
    for program, *arguments in steps:
        command = [str(programs / program), *arguments]
        if len(steps) == 1 and os.name == "posix":
            os.execv(command[0], command)  # so that signals reach the program itself
        code = subprocess.call(command)
        if code:
            return code
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
