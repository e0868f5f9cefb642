"""What a release offered is still there, under the same paths."""

import importlib
import inspect
import subprocess
import sys

import pytest
from helpers import reference

import optexplore as ox
from optexplore.moved import MOVED

RELEASED = reference("released.json")


@pytest.mark.parametrize("path", RELEASED)
def test_a_released_name_keeps_its_path_methods_and_arguments(path):
    module, _, name = path.rpartition(".")
    thing = getattr(importlib.import_module(f"optexplore.{module}"), name)
    assert getattr(ox, name, thing) is thing
    for member, arguments in RELEASED[path].items():
        found = getattr(thing, member) if member else thing
        if then := arguments.split():
            now = {k: v for k, v in inspect.signature(found).parameters.items() if k != "self"}
            if all(each.kind == each.KEYWORD_ONLY for each in now.values()):  # they have no order
                assert set(then) <= now.keys(), member
            else:
                assert list(now)[: len(then)] == then, member


def test_an_old_path_is_the_new_module_in_every_form_of_import():
    for old, new in MOVED.items():
        assert importlib.import_module(old) is importlib.import_module(new)
        assert sys.modules[old].__spec__.name == new
    code = """
from optexplore.engine.run import Run
from optexplore.engine import race
import optexplore.live.report
assert Run is optexplore.Run and race.race is optexplore.race and optexplore.live.report.Report
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("optexplore.engine.nothing")
