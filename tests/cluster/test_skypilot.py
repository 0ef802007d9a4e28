"""The generated tasks, before SkyPilot's own schema and parser. Nothing is launched."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from onward.config.document import parse_yaml
from tests.support import ONWARD, ROOT, fingerprint_of, finish, logged, record_of, start, wait_for

pytestmark = pytest.mark.slow

# In an environment of its own, since it pins much. `make test-all` builds it.
SKY_PYTHON = ROOT / ".venv-skypilot/bin/python"

CHECK = """
import socket, sys

def refuse(*arguments):
    raise SystemExit(f"SkyPilot tried to reach {arguments}")

socket.socket.connect = socket.getaddrinfo = refuse

import sky, yaml
from sky.utils import common_utils, schemas

for file in sys.argv[1:]:
    task = yaml.safe_load(open(file))
    common_utils.validate_schema(task, schemas.get_task_schema())
    common_utils.validate_schema(task.get("resources", {}), schemas.get_resources_schema())
    parsed = sky.Task.from_yaml(file)
    parsed.validate_name()
    parsed.validate_run()
    parsed.expand_and_validate_workdir()
    parsed.expand_and_validate_file_mounts()
    (resources,) = parsed.resources
    print("task", parsed.name, parsed.num_nodes, resources.use_spot, resources.job_recovery)
"""

ENVS = """
tpu:
  platform: tpu
  mirror_dir: gs://bucket/runs
  launcher: {name: skypilot, resources: {accelerators: tpu-v6e-16}}
gpu:
  platform: gpu
  mirror_dir: s3://bucket/runs
  launcher: {name: skypilot, spot: false, num_nodes: 2, resources: {accelerators: "A100:8"}, envs: {A: "no"}}
mine:
  launcher: {name: skypilot, cluster: mine, setup: source env/bin/activate}
typo:
  launcher: {name: skypilot, cluster: mine, num_node: 2}
"""


def test_skypilot_takes_each_kind_of_task(project, onward_cli, tmp_path):
    (project / "envs.yaml").write_text(ENVS)
    for name in ("tpu", "gpu", "mine", "typo"):
        Path(f"{name}.yaml").write_text(
            onward_cli("train", project, "--env", name, "--out", "My run #1", "--dry-run").out
        )
    quiet = os.environ | {
        "HOME": str(tmp_path),
        "SKYPILOT_DISABLE_USAGE_COLLECTION": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    said = finish(start(SKY_PYTHON, "-c", CHECK, "tpu.yaml", "gpu.yaml", "mine.yaml", env=quiet))[0]
    out = [line.removeprefix("task ") for line in said.splitlines() if line.startswith("task ")]
    assert [line.split()[:3] for line in out] == [
        ["My-run-1", "1", "True"],
        ["My-run-1", "2", "False"],
        ["My-run-1", "1", "False"],
    ]
    assert "'recover_on_exit_codes': [75, 143]" in out[0]
    assert "num_node" in finish(start(SKY_PYTHON, "-c", CHECK, "typo.yaml", env=quiet), 1)[1]


def test_the_tasks_command_goes_on_on_a_new_machine_although_it_was_launched_fresh(
    project, onward_cli, tmp_path
):
    block = {"platform": "cpu", "mirror_dir": f"file://{tmp_path}/bucket", "launcher": "skypilot"}
    (project / "envs.yaml").write_text(json.dumps({"cloud": block}))
    settings = ["duration=1500", "checkpoint.every=500", "eval.every=500"]
    task = parse_yaml(
        onward_cli("train", project, *settings, "--env", "cloud", "--fresh", "--dry-run").out, ""
    ).values

    def machine(name):
        """As SkyPilot leaves it after the setup, but with this environment's packages."""
        home = tmp_path / name
        workdir = shutil.copytree(task["workdir"], home / "sky_workdir")
        for there, here in task["file_mounts"].items():
            shutil.copytree(here, there.replace("~", str(home)))
        (home / ".onward/env").symlink_to(sys.prefix)
        return start(
            "bash", "-c", task["run"], cwd=workdir, env=os.environ | task["envs"] | {"HOME": str(home)}
        )

    first = machine("first")
    wait_for(lambda: list(tmp_path.glob("first/sky_workdir/runs/*/metrics.jsonl")), first)
    first.send_signal(signal.SIGTERM)
    finish(first, 143)
    shutil.rmtree(tmp_path / "first")
    finish(machine("second"))
    finish(start(*ONWARD, "train", project, *settings, "--out", "alone"))
    (run,) = tmp_path.glob("second/sky_workdir/runs/*")
    assert run.name == "project" and len(record_of(run)["starts"]) == 2
    assert (fingerprint_of(run), logged(run)) == (fingerprint_of("alone"), logged("alone"))
