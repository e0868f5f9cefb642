import gc
import os
import signal
import sys

import pytest
import torch

import optexplore as ox


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    if config.option.markexpr == "gpu":
        return
    from hypothesis import HealthCheck, settings

    quick = {"derandomize": True, "database": None, "deadline": None, "max_examples": 40}
    settings.register_profile("quick", **quick, suppress_health_check=list(HealthCheck))
    settings.load_profile("quick")


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` opens no other test, since a machine with a card may lack what those import."""
    if config.option.markexpr == "gpu":
        return not collection_path.name.startswith(("tests", "devices", "test_gpu"))


def pytest_collection_finish():
    gc.freeze()  # the frameworks that the tests import have a million objects for it to walk


@pytest.fixture(autouse=True, scope="session")
def own_home(tmp_path_factory):
    """Keep autosaves and downloads out of the user's folder."""
    os.environ["OPTEXPLORE_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_itemcollected(item):
    if item.get_closest_marker("browser") or item.get_closest_marker("install"):
        item.add_marker("slow")


def pytest_runtest_setup(item):
    has_card = torch.cuda.device_count() or "devices.pretend_card" in sys.modules
    if item.get_closest_marker("gpu") and not has_card:
        pytest.skip("no CUDA card")


@pytest.fixture
def dashboard():
    made = []

    def make(*arguments, **options):
        made.append(ox.LiveTraining(*arguments, **{"pace": None, "autosave": False, **options}))
        return made[-1]

    yield make
    for live in made:
        live.close()


@pytest.fixture
def many_snapshots(monkeypatch):
    """A short recording then has the snapshots that a long one would."""
    due = "optexplore.recorder.steps.Steps._is_snapshot_due"
    monkeypatch.setattr(due, lambda steps: steps.step % 4 == 2)
