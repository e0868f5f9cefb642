"""Run the GPU tests and the GPU benchmark, and write one report, which has no paths of yours.

Each part has a process and a time limit of its own, so the whole takes under eight minutes. It runs
from a bare checkout, and needs pytest but no Jupyter or plotting package.
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
MACHINE = """
import torch, optexplore
print("optexplore", optexplore.__version__, "with torch", torch.__version__)
print("CUDA", torch.version.cuda, "and cuDNN", torch.backends.cudnn.version())
for card in map(torch.cuda.get_device_properties, range(torch.cuda.device_count())):
    print(f"{card.name}, {card.total_memory / 2**30:.0f} GiB, capability {card.major}.{card.minor}")
if not torch.cuda.device_count():
    print("There is no CUDA card.")
"""


class Part(NamedTuple):
    title: str
    outcome: str
    text: str


def without_paths(text: str, scratch: Path) -> str:
    places = {ROOT: "<checkout>", scratch: "<scratch>", Path.home(): "~"}
    places |= {Path(each): "<python>" for each in (sys.prefix, sys.base_prefix)}
    names = {str(path): name for place, name in places.items() for path in (place, place.resolve())}
    names |= {os.path.relpath(sys.prefix, ROOT): "<python>"}  # as pytest writes it
    for path in sorted(names, key=len, reverse=True):
        text = text.replace(path, names[path]) if len(path) > 4 else text
    return text


def together(parts: dict[str, list[str]], seconds: int, scratch: Path) -> list[Part]:
    """Run Python with each part's arguments, all at once, for at most so long."""
    paths = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "tests"), os.getenv("PYTHONPATH")]))
    variables = {"PYTHONPATH": paths, "TMPDIR": str(scratch), "TQDM_DISABLE": "1", "COLUMNS": "120"}
    options = {"cwd": ROOT, "env": os.environ | variables, "stderr": subprocess.STDOUT}
    deadline, running, done = time.monotonic() + seconds, {}, []
    for title, arguments in parts.items():
        print(f"{title}, for at most {seconds} s...", flush=True)
        with (scratch / title).open("w") as log:
            running[title] = subprocess.Popen(
                [sys.executable, "-u", *arguments], stdout=log, **options
            )
    for title, process in running.items():
        try:
            outcome = "failed" if process.wait(max(0, deadline - time.monotonic())) else "passed"
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
            outcome = f"stopped after {seconds} s"
        text = (scratch / title).read_text(errors="replace").strip()
        done.append(Part(title, outcome, without_paths(text, scratch)))
    return done


def versions() -> str:
    found = {each.name.lower(): each.version for each in metadata.distributions() if each.name}
    wanted = ("numpy", "triton", "cloudpickle", "safetensors", "pydantic", "pytest")
    system = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    return ", ".join([system, *(f"{name} {found[name]}" for name in wanted if name in found)])


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="on a pretend card, on the CPU")
    parser.add_argument("--to", type=Path, default=Path("gpu-report.txt"), help="the report's file")
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="picks tests, as in pytest")
    given, started = parser.parse_args(), time.monotonic()
    pytest = ["-m", "pytest", "-m", "gpu", "-v", "--no-header", "--tb=short", "-k", given.k]
    pytest += [
        "--durations=3",
        "-p",
        "no:cacheprovider",
        "-p",
        "no:hypothesispytest",
        "-p",
        "devices.bare",
    ]
    pytest += ["-p", "devices.pretend_card"] if given.rehearse else []
    tests = {
        "Tests of runs": [*pytest, "tests/devices/test_gpu.py"],
        "Tests of scripts": [*pytest, "tests/devices/test_gpu_scripts.py"],
    }
    benchmark = ["benchmarks/gpu.py", *(["--device=cpu", "--small"] if given.rehearse else [])]
    with tempfile.TemporaryDirectory() as folder:
        slower = 5 if given.rehearse else 1  # as the pretend card is
        parts = together({"The machine": ["-c", MACHINE]}, 40 * slower, scratch := Path(folder))
        if "no CUDA card" in parts[0].text and not given.rehearse:
            sys.exit(f"{parts[0].text} To rehearse on the CPU, pass --rehearse.")
        parts += together(tests, 280 * slower, scratch)
        parts += together(
            {"The benchmark": benchmark}, int(started + 465 * slower - time.monotonic()), scratch
        )
    title = (
        "A rehearsal on the CPU, whose figures mean nothing" if given.rehearse else "A GPU report"
    )
    summary = [f"{title}. It took {time.monotonic() - started:.0f} s.", versions()]
    summary += [f"{part.title}: {part.outcome}" for part in parts]
    sections = ["\n".join(summary), *(f"## {part.title}\n\n{part.text}" for part in parts)]
    given.to.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    print("", *summary, f"The report is {given.to}.", sep="\n")
    return all(part.outcome == "passed" for part in parts)


if __name__ == "__main__":
    sys.exit(not main())
