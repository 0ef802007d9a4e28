import importlib
import os
import sys
from pathlib import Path

import pytest
from PIL import Image

from tests.support import ROOT, finish, start

EXAMPLES = ROOT / "examples"


@pytest.fixture
def example(monkeypatch):
    """Imports `folder/module`, and forgets it afterwards: the examples' modules share names."""

    def load(path):
        folder, module = path.split("/")
        monkeypatch.syspath_prepend(EXAMPLES / folder)
        return importlib.import_module(module)

    yield load
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(EXAMPLES)):
            del sys.modules[name]


@pytest.fixture
def run_example(tmp_path):
    """Runs an example's one command on `tmp_path/data`. Returns its runs' folder and its output."""

    def run(name, *arguments):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        offline = {
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        command = EXAMPLES / name / "run.sh", "--data-dir", "data", *arguments
        out, _ = finish(start(*command, cwd=tmp_path, env=os.environ | offline | {"PATH": path}))
        with Image.open(tmp_path / "runs" / name / "results.png") as picture:
            assert len(picture.getcolors(2**24)) > 10
        return tmp_path / "runs" / name, out

    return run
