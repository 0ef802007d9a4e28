"""`onward doctor`, and the check for the first GPU, which is built on it."""

import json
import os
import sys

import jax
import pytest

from onward.tools.doctor import kill_test
from tests.support import ONWARD, ROOT, contents, finish, start

pytestmark = pytest.mark.slow


def test_doctor_passes_here_and_leaves_nothing_behind(tmp_path):
    report = json.loads(finish(start(*ONWARD, "doctor", "--json", cwd=tmp_path))[0])
    result = report["kill_test"]
    assert result["same_bits"] and 0 < result["resumed_from"] < result["killed_at"]
    assert report["versions"]["jax"] == jax.__version__
    assert [device["platform"] for device in report["devices"]] == ["cpu"]
    assert report["matmul_flops"]["float32"] > 0
    assert not contents(tmp_path)


def test_doctor_fails_for_a_run_that_does_not_repeat(onward_cli, tmp_path, monkeypatch):
    (tmp_path / "noise.py").write_text(
        "import os\n\ndef jitter(example, rng):\n    return example | {'y': os.urandom(1)[0] % 4}\n"
    )
    monkeypatch.setitem(kill_test._CONFIG["data"], "transform", f"{tmp_path}/noise.py:jitter")
    assert "FAILED. A run that was killed at step 25" in onward_cli("doctor", code=1).out


def test_doctor_still_reports_when_jax_cannot_start():
    process = start(*ONWARD, "doctor", env=os.environ | {"JAX_PLATFORMS": "no_such_platform"})
    out, _ = finish(process, 1)
    assert f"jax {jax.__version__}" in out and "JAX can't compute on this machine" in out and "FAILED" in out


def test_the_gpu_check_runs_on_two_cpu_devices(tmp_path):
    pytest.importorskip("torch")
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    table = tmp_path / "table.md"
    process = start(sys.executable, "-m", "benchmarks.gpu_check", "--out", table, cwd=ROOT, env=variables)
    out, err = process.communicate(timeout=600)
    assert process.returncode == 0, out + err
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.read_text().splitlines()]
    assert ["float32", "The same bits"] in rows and ["bfloat16, FSDP on 2 devices", "The same bits"] in rows
    losses = {(row[0], row[1]): float(row[-1]) for row in rows if len(row) == 6 and row[2][0].isdigit()}
    assert len(losses) == 9
    for tool in ("Onward", "Bare PyTorch loop"):
        assert losses[tool, "float32"] == pytest.approx(losses["Bare JAX loop", "float32"], abs=0.002)
