import pytest

from tests.tuning.line import CONFIG, MODEL


@pytest.fixture
def line(project):
    """The config of a linear regression, which compiles and trains quickly."""
    (project / "line.py").write_text(MODEL)
    (project / "line.yaml").write_text(CONFIG)
    return project / "line.yaml"
