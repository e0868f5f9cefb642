import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import optexplore as ox

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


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
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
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
