import pytest

from tests.cluster.groups import copy_project, train
from tests.support import finish


@pytest.fixture(scope="session")
def left_alone(tmp_path_factory):
    """The project, after two processes have trained it undisturbed, and what they printed."""
    folder = copy_project(tmp_path_factory.mktemp("left-alone"))
    return folder, *finish(train(folder, "--processes", 2))


@pytest.fixture
def folder(tmp_path):
    return copy_project(tmp_path)
