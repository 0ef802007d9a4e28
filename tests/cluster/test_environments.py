import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from onward.config.document import parse_yaml
from tests.support import blobs, contents, record_of

NASTY = 'it\'s "a" $(touch ran) `touch ran` %j #1; é'


def write_envs(project, **blocks):
    (project / "envs.yaml").write_text(json.dumps(blocks, indent=1))


def fake_program(folder, name, monkeypatch, code=0):
    """Notes its arguments, its input and any file that it is given."""
    (folder / "bin").mkdir(exist_ok=True)
    (program := folder / "bin" / name).write_text(
        f"#!{sys.executable}\nimport json, os, sys\n"
        "files = [open(a).read() for a in sys.argv[1:] if a.endswith('.yaml') and os.path.isabs(a)]\n"
        f"text = sys.stdin.read() if {name!r} == 'sbatch' else ''.join(files)\n"
        f"print(json.dumps([sys.argv[1:], text]), file=open({str(folder / name)!r} + '.calls', 'a'))\n"
        f"sys.exit({code})\n"
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}")
    return lambda: [json.loads(line) for line in (folder / f"{name}.calls").read_text().splitlines()]


@pytest.mark.slow
def test_an_environment_moves_the_data_and_the_run_and_lies_between_the_config_and_the_command(
    project, onward_cli, tmp_path
):
    (project / "store").mkdir()
    for name in ("train.npz", "val.npz"):
        (project / name).rename(project / "store" / name)
    overrides = {"optimizer.lr": 0.5, "duration": 7, "optimizer": {"weight_decay": 0.25}}
    block = {
        "data_dir": "store",
        "out_dir": "../out",
        "mirror_dir": "copies",
        "platform": "cpu",
        "devices": 2,
    }
    write_envs(project, lab=block | {"overrides": overrides})
    assert "2 x cpu" in onward_cli("train", project, "--env", "lab", "duration=2").err
    settings = record_of(tmp_path / "out/project")["settings"]
    assert [settings[key] for key in ("optimizer.lr", "optimizer.weight_decay", "duration")] == [
        0.5,
        0.25,
        "2 steps",
    ]
    assert settings["data.train.path"] == str(project / "store/train.npz")
    assert json.loads(onward_cli("status", project / "copies/project", "--json").out)["step"] == 2

    shutil.move(project / "store", tmp_path / "moved")
    assert "val/loss" in onward_cli("eval", "out/project", "--data-dir", "moved").out
    onward_cli("resume", "out/project", "duration=3", "--data-dir", "moved")


@pytest.mark.slow
def test_code_gets_the_data_dir_and_a_file_named_on_the_command_line_stays_here(
    project, onward_cli, tmp_path
):
    (project / "loading.py").write_text(
        "import numpy as np\n\n"
        "def load(extra, data_dir=None):\n"
        "    return dict(np.load(data_dir / 'rows.npz')) | dict(np.load(extra))\n"
    )
    for place in ("first", "second"):
        (tmp_path / place).mkdir()
        np.savez(tmp_path / place / "rows.npz", x=blobs(24)["x"])
        np.savez(tmp_path / place / "labels.npz", y=blobs(24)["y"])
    np.savez("mine.npz", **blobs(5))
    command = [
        "train",
        project,
        "data.train={use: project/loading.py:load, extra: labels.npz}",
        "data.eval.val=mine.npz",
    ]
    assert "24 examples" in onward_cli(*command, "duration=1", "--data-dir", "first").err
    assert "data.train" not in onward_cli(*command, "duration=2", "--data-dir", "second").err
    assert record_of("runs/project")["settings"]["data.eval.val.path"] == str(tmp_path / "mine.npz")
    shutil.move("second/labels.npz", project)
    (project / "own.yaml").write_text(
        "extends: config.yaml\ndata: {train: {use: loading.py:load, extra: labels.npz}}"
    )
    err = onward_cli(
        "train", project / "own.yaml", "data.eval.val=null", "duration=1", "--data-dir", "second"
    ).err
    assert re.search(r"data\.train uses .* from the project folder", err)


MANAGED = {"platform": "tpu", "mirror_dir": "s3://bucket/runs"}


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (
            {"platform": "tpu"},
            "envs.yaml, line 3: lab.platform: the environment requires a TPU, but JAX is using the CPU",
        ),
        ({"out_dirs": "x"}, "line 3: lab.out_dirs: unknown key. Did you mean 'out_dir'?"),
        ({"out_dir": "s3://bucket"}, "To upload runs to that URL, set mirror_dir"),
        ({"devices": "all"}, "lab.devices: expected a number or a list"),
        ({"overrides": {"optimiser.lr": 1}}, "envs.yaml, line 4: optimiser: unknown key"),
        ({"launcher": "slrum"}, "Did you mean 'slurm'?"),
        (
            {"launcher": {"name": "slurm", "signal": "USR1"}},
            "lab.launcher.signal: Onward sets this option itself",
        ),
        ({"launcher": {"name": "slurm", "comment": "a\ntouch ran"}}, "one line of text"),
        ({"launcher": {"name": "slurm", "--x y": 1}}, "an sbatch option, without its leading dashes"),
        ({"launcher": {"name": "slurm", "time": "1:30"}}, "2 minutes must be shorter than the job's time"),
        (
            {"launcher": "slurm"},
            "`sbatch` isn't on the PATH. Run this on a login node. To train on this machine",
        ),
        ({"launcher": {}}, "expected the scheduler's name"),
        ({"launcher": "skypilot"}, "Add one to the environment, for example mirror_dir"),
        ({"launcher": "skypilot", "platform": "cpu", "mirror_dir": "bucket"}, "would be lost with it"),
        ({"launcher": {"name": "skypilot", "resources": {"use_spot": True}}} | MANAGED, "from launcher.spot"),
        (
            {"launcher": "skypilot", "mirror_dir": "s3://bucket"},
            "lab.platform: a managed job needs this setting",
        ),
        ({"launcher": "skypilot"} | MANAGED, "no TPU is requested. Add one, for example accelerators"),
        (
            {"launcher": {"name": "skypilot", "cluster": "mine", "spot": False}},
            "no effect on an existing cluster",
        ),
        ({"launcher": {"name": "skypilot", "cluster": "mine"}, "platform": "gpu"}, "no GPU is requested"),
        (
            {
                "launcher": {"name": "skypilot", "file_mounts": {"/runs": "s3://bucket"}},
                "platform": "cpu",
                "mirror_dir": "/runs/all",
            },
            "which is only copied to the job's machine",
        ),
        ({"launcher": {"name": "skypilot", "cluster": "--down"}}, "lab.launcher.cluster"),
    ],
    ids=str,
)
def test_mistakes_name_their_line_and_nothing_is_written(block, message, project, onward_cli, monkeypatch):
    monkeypatch.setenv("PATH", "")
    write_envs(project, lab=block)
    assert message in onward_cli("train", project, "--env", "lab", code=2).err
    assert not Path("runs").exists()


def test_a_missing_file_or_block_is_explained(project, onward_cli):
    assert "there is no envs.yaml beside" in onward_cli("train", project, "--env", "lab", code=2).err
    write_envs(project, laptop=None)
    assert "Did you mean 'laptop'?" in onward_cli("train", project, "--env", "lapto", code=2).err


def test_a_dry_run_writes_nothing_and_shows_what_is_submitted(project, onward_cli, tmp_path, monkeypatch):
    write_envs(
        project,
        lab={"launcher": {"name": "slurm", "cpus_per_task": 4, "exclusive": True}},
        local={"processes": 2},
    )
    shutil.copy(project / "config.yaml", project / "other.yaml")
    calls, before = fake_program(tmp_path, "sbatch", monkeypatch), contents(tmp_path)
    assert (
        "--env=local --here --processes=2" in onward_cli("train", project, "--env", "local", "--dry-run").out
    )
    command = ["train", project, project / "other.yaml", "--env", "lab", "--out", "both"]
    shown = onward_cli(*command, "--dry-run").out
    assert contents(tmp_path) == before and "#SBATCH --cpus-per-task=4\n#SBATCH --exclusive\n" in shown
    onward_cli(*command)
    submitted = "".join(f"{script}\n" for _, script in calls())
    assert [line for line in submitted.splitlines() if "LAUNCH" not in line] == [
        line for line in shown.splitlines() if "LAUNCH" not in line
    ]
    assert "--out=both/project" in calls()[0][1] and "--out=both/other" in calls()[1][1]
    fake_program(tmp_path, "sbatch", monkeypatch, code=1)
    assert "`sbatch` refused the job" in onward_cli(*command, code=1).err


@pytest.mark.parametrize("launcher", ["slurm", "skypilot"])
def test_names_and_values_stay_text_in_a_script(launcher, project, onward_cli, tmp_path, monkeypatch):
    folder = shutil.copytree(project, project / NASTY)
    block = {"launcher": {"name": launcher}, "platform": "cpu", "mirror_dir": "s3://bucket"}
    write_envs(project, **{NASTY: block})
    monkeypatch.chdir(folder)
    override = f"model.label={json.dumps(NASTY + chr(10) + 'touch ran')}"
    text = onward_cli("train", "config.yaml", override, "--env", NASTY, "--out", NASTY, "--dry-run").out
    calls = fake_program(tmp_path, "srun" if launcher == "slurm" else "python", monkeypatch)
    script = text if launcher == "slurm" else parse_yaml(text, "task").values["run"]
    subprocess.run(["bash", "-c", script], cwd=project, check=True, env=os.environ | {"HOME": str(tmp_path)})
    assert {override, f"--env={NASTY}", f"--out={NASTY}"} <= set(calls()[0][0])
    assert not list(tmp_path.rglob("ran"))


def test_skypilot_gets_a_managed_spot_job_a_dedicated_one_or_a_job_on_a_cluster(
    project, onward_cli, tmp_path, monkeypatch
):
    launcher = {"name": "skypilot", "resources": {"accelerators": "tpu-v6e-8"}}
    write_envs(
        project,
        spot=MANAGED | {"launcher": launcher},
        dedicated=MANAGED | {"launcher": launcher | {"spot": False}},
        mine={"launcher": {"name": "skypilot", "cluster": "mine"}},
    )
    calls = fake_program(tmp_path, "sky", monkeypatch)
    for name in ("spot", "dedicated", "mine"):
        onward_cli("train", project, "--env", name)
    assert [arguments[:2] for arguments, _ in calls()] == [["jobs", "launch"]] * 2 + [["exec", "mine"]]
    spot, dedicated, mine = (parse_yaml(text, "task").values for _, text in calls())
    assert (spot["resources"]["use_spot"], dedicated["resources"]["use_spot"]) == (True, False)
    assert "'jax[tpu]==" in spot["setup"] and "s3fs==" in spot["setup"]
    assert mine.keys() == {"name", "workdir", "envs", "run"}


@pytest.mark.parametrize("code", [0, 75, 143])
def test_a_task_with_a_cached_mount_lets_skypilot_flush_it(code, project, onward_cli, tmp_path, monkeypatch):
    mounts = {"/runs": {"source": "s3://bucket", "mode": "MOUNT_CACHED"}}
    launcher = {"name": "skypilot", "file_mounts": mounts}
    write_envs(project, lab={"launcher": launcher, "platform": "cpu", "mirror_dir": "/runs/all"})
    task = parse_yaml(onward_cli("train", project, "--env", "lab", "--dry-run").out, "").values
    fake_program(tmp_path, "python", monkeypatch, code)
    # SkyPilot appends its own lines in this way.
    done = subprocess.run(
        ["bash", "-c", task["run"] + '\necho "flushing after $?"'], cwd=project, capture_output=True
    )
    assert done.stdout == f"flushing after {code}\n".encode()


def test_a_managed_job_installs_its_trackers_and_jax_for_its_platform(project, onward_cli):
    launcher = {"name": "skypilot", "resources": {"accelerators": "A100"}}
    write_envs(project, lab={"launcher": launcher, "platform": "gpu", "mirror_dir": "s3://bucket"})

    def packages(*overrides):
        task = parse_yaml(
            onward_cli("train", project, *overrides, "--env", "lab", "--dry-run").out, ""
        ).values
        return set(re.findall(r"[\w\[\]-]+", task["setup"]))

    assert "jax[cuda]" in packages() and not {"wandb", "mlflow-skinny"} & packages()
    assert {"wandb", "mlflow-skinny", "sqlalchemy"} <= packages("log.wandb=true", "log.mlflow=true")


def test_a_slurm_job_passes_its_cores_on_to_srun(project, onward_cli, tmp_path):
    write_envs(project, lab={"launcher": {"name": "slurm", "cpus_per_task": 6}})
    script = onward_cli("train", project, "--env", "lab", "--dry-run").out
    srun = 'srun() { bash -c "echo \\$SRUN_CPUS_PER_TASK"; }\n'
    variables = os.environ | {"SLURM_CPUS_PER_TASK": "6"}
    assert subprocess.run(["bash", "-c", srun + script], env=variables, capture_output=True).stdout == b"6\n"
