"""Build the API site from the notebooks, with their outputs, in `_site`.

The notebooks are run in a copy, so the sources stay free of outputs.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import plotly.io
from plotly.offline import get_plotlyjs

import optexplore as ox

ROOT = Path(__file__).resolve().parent.parent
QUARTO = """
project: {type: website, resources: [plotly.min.js, race.html]}
format:
  html: {theme: cosmo, toc: true}
website:
  title: optexplore
  sidebar: {style: floating}
metadata-files: [nbdev.yml, sidebar.yml]
"""


def make_static(notebook: Path, depth: int) -> None:
    """Turn figures into HTML, the playground into its exported page, and the rest into notes."""
    content = json.loads(notebook.read_text("utf-8"))
    for cell in content["cells"]:  # or nbdev would run some examples again, out of their context
        if cell["cell_type"] == "code" and not "".join(cell["source"]).startswith("#|"):
            cell["source"] = ["#| eval: false\n", *cell["source"]]
    for output in (output for cell in content["cells"] for output in cell.get("outputs", ())):
        data = output.get("data", {})
        if figure := data.get("application/vnd.plotly.v1+json"):
            library = "../" * depth + "plotly.min.js"
            page = plotly.io.to_html(
                figure, include_plotlyjs=library, full_html=False, validate=False
            )
            output["data"] = {"text/html": [page]}
        elif "".join(data.get("text/plain", "")).startswith("<optexplore Playground"):
            source = "../" * depth + "race.html"
            frame = f'<iframe src="{source}" title="A race" width="100%" height="820"></iframe>'
            output["data"] = {"text/html": [frame]}
        elif "application/vnd.jupyter.widget-view+json" in data:
            output["data"] = {"text/plain": ["A live widget. Run this notebook to use it."]}
    # nbdev cannot document a notebook whose last cell is exported.
    content["cells"].append(
        {"cell_type": "markdown", "id": "end", "metadata": {}, "source": ["&nbsp;"]}
    )
    notebook.write_text(json.dumps(content), "utf-8")


if not shutil.which("quarto"):
    sys.exit(
        "The site needs Quarto. Install it from https://quarto.org, or with: conda install -c "
        "conda-forge quarto"
    )
with tempfile.TemporaryDirectory() as folder:
    copy, nbs = Path(folder), Path(folder, "nbs")
    for name in ("nbs", "optexplore"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns(".*"))
    shutil.copy(ROOT / "pyproject.toml", copy)
    environment = os.environ | {"PLOTLY_RENDERER": "plotly_mimetype"}
    subprocess.run(
        ["nbdev-test", "--n-workers", "0", "--save"], cwd=copy, env=environment, check=True
    )
    for path in nbs.rglob("*.ipynb"):
        make_static(path, len(path.relative_to(nbs).parts) - 1)
    for name, text in (("_quarto.yml", QUARTO), ("plotly.min.js", get_plotlyjs())):
        (nbs / name).write_text(text, "utf-8")
    ox.Playground().save_html(nbs / "race.html")
    subprocess.run(["nbdev-docs", "--n-workers", "0"], cwd=copy, check=True)
    shutil.rmtree(ROOT / "_site", ignore_errors=True)
    shutil.move(copy / "_docs", ROOT / "_site")
print(f"Open {ROOT / '_site' / 'index.html'}")
