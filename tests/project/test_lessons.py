import re

import nbformat
import pytest
from nbclient import NotebookClient

from optexplore.cli.notebooks import SHIPPED, START, cells_of

LESSONS = sorted(SHIPPED.glob("lessons/*.ipynb"))


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_a_lesson_runs_and_checks_its_claim(path, tmp_path):
    notebook = nbformat.read(path, 4)
    assert "?" in notebook.cells[0].source.splitlines()[0] and "assert" in notebook.cells[-1].source
    NotebookClient(notebook, store_widget_state=False, timeout=300).execute(cwd=tmp_path)
    saved = nbformat.writes(notebook)
    assert len(saved) < 1_000_000 and not list(tmp_path.iterdir())
    assert "one-config" not in path.name or "Compared: PyTorch, fastai, Lightning" in saved


def test_the_start_notebook_links_every_lesson():
    links = re.findall(r"\]\((.*?)\)", cells_of(SHIPPED / START)[1][1])
    assert [SHIPPED / link for link in links] == LESSONS and len(links) == 9
