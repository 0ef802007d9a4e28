"""Sweeps with --env: on a real Slurm, and on a stand-in for SkyPilot's command."""

import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest

from onward.cluster.skypilot import SkyPilot
from onward.errors import OnwardError
from tests.cluster.test_environments import write_envs
from tests.cluster.test_slurm import slurm  # noqa: F401
from tests.support import ONWARD, finish, record_of, start, wait_for
from tests.tuning.line import SEARCH, essence, runs_of

# It runs each task to its end in a copy of the project, which is then lost, as a job's machine is.
SKY = """
import os, shutil, subprocess, sys, tempfile
from ruamel.yaml import YAML

if "queue" in sys.argv:
    sys.exit(print('Fetching job queue for: mine\\n{\\n  "mine": []\\n}'))
task = YAML().load(open(sys.argv[-1]))
print(task["name"], file=open("submitted", "a"))
print("Job submitted")
with tempfile.TemporaryDirectory() as machine:
    workdir = shutil.copytree(task["workdir"], f"{machine}/sky_workdir")
    subprocess.run(["bash", "-c", task["run"]], cwd=workdir, env=os.environ | task["envs"])
"""


def install_sky(code, monkeypatch):
    program = Path("bin/sky").absolute()
    program.parent.mkdir(exist_ok=True)
    program.write_text(f"#!{sys.executable}\n{code}")
    program.chmod(0o755)
    monkeypatch.setenv(
        "PATH", f"{program.parent}{os.pathsep}{Path(sys.executable).parent}", prepend=os.pathsep
    )


@pytest.mark.slow
def test_a_search_on_slurm_that_is_killed_and_repeated_submits_each_trial_once(slurm, line):  # noqa: F811
    write_envs(line.parent, cluster={"launcher": "slurm"})
    alone = finish(start(*ONWARD, "sweep", line, *SEARCH, "--out", "alone"))[0]
    first = min(runs_of(alone), key=lambda run: Path(run["run"], "config.yaml").stat().st_mtime_ns)
    Path("hold").write_text(Path(first["run"]).name)

    command = [*ONWARD, "sweep", line, *SEARCH[:-1], "--env", "cluster"]
    process = slurm.start(*command)
    wait_for(Path("held").exists, process)
    process.kill()
    finish(process, -signal.SIGKILL)
    process = slurm.start(*command)
    assert "has already been submitted" in process.stderr.readline()
    Path("hold").unlink()
    output = finish(process)[0]
    assert essence(output) == essence(alone)
    assert slurm.run(*command) == output
    assert [len(record_of(run["run"])["starts"]) for run in runs_of(output)] == [1] * 6
    assert len(slurm.run("squeue", "--noheader", "--states=all").splitlines()) == 6


@pytest.mark.slow
def test_a_grid_on_skypilot_is_ranked_from_its_mirrors(line, monkeypatch):
    install_sky(SKY, monkeypatch)
    launcher = {"name": "skypilot", "cluster": "mine"}
    write_envs(line.parent, cloud={"mirror_dir": f"file://{Path.cwd()}/bucket", "launcher": launcher})

    def sweep(*arguments, code=0):
        command = [*ONWARD, "sweep", line, "optimizer.lr=0.01,0.1", "--json", *arguments]
        return runs_of(finish(start(*command), code)[0])

    runs = sweep("--env", "cloud")
    assert runs[0]["run"] == f"file://{Path.cwd()}/bucket/line-sweep/optimizer.lr=0.1"
    assert [run["score"] for run in runs] == [run["score"] for run in sweep()]
    shutil.rmtree("runs")
    assert sweep("--env", "cloud") == runs
    assert len(Path("submitted").read_text().split()) == 2
    # The jobs refuse a changed setting, and the old scores must not pass for new ones.
    assert [run["state"] for run in sweep("--env", "cloud", "l2=0.1", code=1)] == ["failed"] * 2


def test_a_dry_run_prints_a_job_with_its_own_name_for_each_trial_and_writes_nothing(project, onward_cli):
    mine = {"launcher": {"name": "skypilot", "cluster": "mine"}}
    named = {"launcher": {"name": "slurm", "job-name": "x"}}
    write_envs(project, cluster={"out_dir": "far", "launcher": "slurm"}, mine=mine, named=named)
    command = ["sweep", project, f"model.{'long' * 20}=1,2", "--dry-run", "--env"]
    scripts = onward_cli(*command, "cluster").out
    assert len(set(re.findall(r"--job-name=(.{1,48})\n", scripts))) == 2
    assert scripts.count(f"--out={project}/far/project-sweep/model.long") == 2
    assert onward_cli(*command, "cluster", "--here").out.count("onward train ") == 2
    assert "mirror_dir" in onward_cli(*command, "mine", code=2).err
    assert "Onward sets this option itself" in onward_cli(*command, "named", code=2).err
    assert not (project / "far").exists() and not Path("runs").exists()


@pytest.mark.slow
def test_skypilots_lists_of_jobs_are_read(project, monkeypatch):
    def active(said, code=0, **block):
        install_sky(f"print({said!r})\nraise SystemExit({code})", monkeypatch)
        return SkyPilot.parse({"name": "skypilot", **block}).active_jobs()

    jobs = [{"job_name": "a"}, {"job_name": "b"}]
    assert active(f"[a log line]\n{json.dumps(jobs, indent=2)}") == {"a", "b"}
    assert active(json.dumps({"mine": jobs}, indent=2), cluster="mine") == {"a", "b"}
    assert active("[]") == active("ClusterNotUpError: No in-progress managed jobs.", code=1) == set()
    with pytest.raises(OnwardError, match="Failed to get"):
        active("Failed to get the job queue for cluster 'mine'.\n{}", cluster="mine")
    with pytest.raises(OnwardError, match="No credentials"):
        active("No credentials", code=1)
