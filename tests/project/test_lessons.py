import ast
import re

import nbformat
import pytest
from helpers import ROOT
from nbclient import NotebookClient

from optexplore.cli.lab import SHIPPED, START, cells_of
from project.tries import TRIES, tries_in

LESSONS = sorted(SHIPPED.glob("lessons/*.ipynb"), key=lambda path: int(path.name.split("-")[0]))
TRYING = """
import sys
sys.path.append({!r})
from project.tries import do_tries
do_tries({!r})
"""


@pytest.mark.slow
@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_a_lesson_runs_and_checks_its_claim(path, tmp_path):
    notebook = nbformat.read(path, 4)
    assert "?" in notebook.cells[0].source.splitlines()[0]
    # The claim's assertions are counted as they run, and each must depend on some result.
    tree = ast.parse(notebook.cells[-1].source)
    claims = [node for node in ast.walk(tree) if isinstance(node, ast.Assert)]
    for number, claim in enumerate(claims):
        assert any(isinstance(node, ast.Name) for node in ast.walk(claim.test))
        counted = f"print('claim {number} ran') or ({ast.unparse(claim.test)})"
        claim.test = ast.parse(counted, mode="eval").body
    notebook.cells[-1].source = ast.unparse(tree)
    notebook.cells.append(nbformat.v4.new_code_cell(TRYING.format(str(ROOT / "tests"), str(path))))
    NotebookClient(notebook, store_widget_state=False, timeout=300).execute(cwd=tmp_path)
    notebook.cells.pop()
    printed = "".join(output.get("text", "") for output in notebook.cells[-1].outputs)
    assert claims and all(f"claim {number} ran" in printed for number in range(len(claims)))
    assert len(nbformat.writes(notebook)) < 1_000_000 and not list(tmp_path.iterdir())
    if "one-config" in path.name:
        outputs = str([cell.get("outputs") for cell in notebook.cells])
        assert "Compared: PyTorch, fastai, Lightning" in outputs


def test_every_try_is_done():
    told = [words for path in LESSONS for words in tries_in(nbformat.read(path, 4))]
    assert sorted(told) == sorted(TRIES) and len(told) >= len(LESSONS)


def test_the_start_notebook_links_every_lesson():
    links = re.findall(r"\]\((.*?)\)", cells_of(SHIPPED / START)[1][1])
    assert [SHIPPED / link for link in links] == LESSONS and len(links) == 12
