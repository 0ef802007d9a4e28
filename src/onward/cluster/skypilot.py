"""A SkyPilot task: a managed job on machines of its own, or a job on a cluster that exists."""

import contextlib
import importlib.metadata
import json
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field

from onward.cluster.launcher import JobRequest, Launcher, ask_scheduler, check_installed, run_scheduler
from onward.cluster.supervisor import LAUNCH_VARIABLE, TERMINATED, TIME_LIMIT
from onward.config.document import dump_yaml
from onward.errors import OnwardError, UsageError
from onward.logs.display import Display
from onward.settings import describe
from onward.utils.accelerators import EXTRAS

_HOME = "~/.onward"
_NO_CONTROLLER = "No in-progress managed jobs"  # It is an error until the first managed job is launched.
_ACCELERATOR_KEYS = {"accelerators", "instance_type", "any_of", "ordered"}
_FILE_SYSTEMS = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
_IF_INSTALLED = ("equinox", "keras", "fsspec", "google-crc32c", "huggingface-hub", "pillow", "pyarrow")

# The shell passes SIGTERM on, and waits until the run has saved. The last line sets the script's exit code.
_WITHOUT_EXEC = """\
{command} &
training=$!
trap 'kill -TERM $training' TERM
while kill -0 $training 2>/dev/null; do wait $training; done
wait $training
"""


class SkyPilot(Launcher):
    """Submits a SkyPilot task. The block's other keys become keys of the task."""

    shares_files: ClassVar[bool] = False

    spot: bool = Field(
        True, description="Whether to use spot instances, which are cheaper but can be preempted."
    )
    cluster: str | None = Field(
        None,
        pattern=r"^\w[\w.-]*$",
        description="The name of an existing SkyPilot cluster to run on, so that no new machines are "
        "started. Onward must be installed there.",
    )

    def render(self, request: JobRequest) -> str:
        given = self.scheduler_options(reserved=("run", "workdir"))
        resources = _mapping(given, "resources")
        variables = _mapping(given, "envs") | {LAUNCH_VARIABLE: request.launch_id}
        mounts = _mapping(given, "file_mounts")
        task = {"name": request.name, "workdir": str(request.root), **given, "envs": variables}
        if self.cluster:
            for key in ("spot", "file_mounts"):
                if key in self.model_fields_set:
                    problem = (
                        "this setting has no effect on an existing cluster (launcher.cluster). Remove it."
                    )
                    raise UsageError(problem, f"launcher.{key}")
            _check_existing(request, resources)
            task["run"] = _lines("set -e", self.setup, _run_script(request, [], may_exec=True))
        else:
            _check_managed(request, resources)
            _check_mirror_lasts(request, mounts)
            # A run that saved on SIGTERM or at its time limit goes on too, even if its machine is up.
            recovery = {"recover_on_exit_codes": [TIME_LIMIT, TERMINATED]}
            task["resources"] = {"use_spot": self.spot, "job_recovery": recovery} | resources
            task["file_mounts"] = mounts | {f"{_HOME}/src/onward": str(Path(__file__).parent.parent)}
            task["setup"] = _lines(_install_script(request), self.setup)
            # What isn't uploaded when the job ends is lost with its machine.
            overrides = [] if request.checkpoint.mirror_wait else ["checkpoint.mirror_wait=1 hour"]
            exports = f"export PATH={_HOME}/env/bin:$PATH PYTHONPATH={_HOME}/src"
            # SkyPilot uploads what a cached mount holds in commands that it appends to the script.
            may_exec = "MOUNT_CACHED" not in map(_mount_mode, mounts.values())
            task["run"] = _lines(exports, _run_script(request, overrides, may_exec))
        # SkyPilot reads YAML 1.1, in which `no` and `1:30` are text only in quotes.
        return f"# {' '.join(self._command())} task.yaml\n{dump_yaml(task, version=(1, 1))}"

    def submit(self, request: JobRequest, text: str) -> None:
        check_installed("sky", "Install SkyPilot, and run `sky check`.")
        command = self._command()
        # SkyPilot shows the price and asks, where there is somebody to answer.
        if not self.cluster and not sys.stdin.isatty():
            command.append("--yes")
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "task.yaml")
            file.write_text(text)
            run_scheduler([*command, str(file)], request)

    def active_jobs(self) -> set[str]:
        check_installed("sky", "Install SkyPilot, and run `sky check`.")
        listing = ["queue", self.cluster] if self.cluster else ["jobs", "queue", "--all"]
        try:
            said = ask_scheduler(["sky", *listing, "--skip-finished", "--output", "json"])
        except OnwardError as error:
            if _NO_CONTROLLER in str(error):
                return set()
            raise
        opening = re.search(r"^(\[\]?|\{\}?)$", said, re.MULTILINE)  # SkyPilot's log comes before its JSON.
        jobs = json.JSONDecoder().raw_decode(said, opening.start())[0] if opening else None
        if self.cluster and jobs is not None:
            jobs = jobs.get(self.cluster)
        if jobs is None:
            raise OnwardError(f"SkyPilot didn't list its jobs: {said.strip()}")
        return {job["job_name"] for job in jobs}

    def _command(self) -> list[str]:
        action = ["exec", self.cluster] if self.cluster else ["jobs", "launch"]
        return ["sky", *action, "--detach-run"]


def _mapping(given: dict[str, Any], key: str) -> dict[str, Any]:
    value = given.get(key, {})
    if not isinstance(value, dict):
        problem = f"expected a mapping of names to values, but got {describe(value)}."
        raise UsageError(problem, f"launcher.{key}")
    return value


def _check_managed(request: JobRequest, resources: dict[str, Any]) -> None:
    if request.checkpoint.mirror is None:
        raise UsageError(
            "a managed job needs a mirror, because the run would be lost when its machines are released or "
            "preempted. Add one to the environment, for example mirror_dir: s3://bucket/runs.",
            "launcher",
        )
    if "use_spot" in resources:
        raise UsageError(
            "Onward sets this option from launcher.spot. Set launcher.spot instead.",
            "launcher.resources.use_spot",
        )
    if request.platform is None:
        raise UsageError(
            "a managed job needs this setting to install the right build of JAX. Set it to cpu, gpu or tpu.",
            "platform",
        )
    _check_accelerator(request, resources)


def _check_existing(request: JobRequest, resources: dict[str, Any]) -> None:
    """On a cluster that exists, SkyPilot hides the GPUs from a job that asks for none."""
    if request.platform == "gpu":
        _check_accelerator(request, resources)
    elif request.platform is None and _ACCELERATOR_KEYS.isdisjoint(resources):
        Display(verbose=0).warn(
            "The job asks for no GPU, so SkyPilot gives it none. To use the cluster's GPUs, set "
            "launcher.resources.accelerators, for example to A100:8. Otherwise, set platform to cpu or tpu."
        )


def _check_accelerator(request: JobRequest, resources: dict[str, Any]) -> None:
    if request.platform in EXTRAS and _ACCELERATOR_KEYS.isdisjoint(resources):
        example = {"gpu": "A100:8", "tpu": "tpu-v6e-8"}[request.platform]
        problem = f"no {request.platform.upper()} is requested. Add one, for example accelerators: {example}."
        raise UsageError(problem, "launcher.resources")


def _check_mirror_lasts(request: JobRequest, mounts: dict[str, Any]) -> None:
    url = request.checkpoint.mirror or ""
    place = url.removeprefix("file://")
    if "://" in place:
        return
    around = [mount for mount in mounts if Path(place).is_relative_to(mount)]
    if around:
        mount = max(around, key=len)
        if _mount_mode(mounts[mount]) != "COPY":
            return
        raise UsageError(
            f"the mirror {url} is in {mount}, which is only copied to the job's machine, so the run would be "
            "lost with it. Mount a bucket there, as in {source: s3://bucket, mode: MOUNT}, or give a URL.",
            "launcher.file_mounts",
        )
    problem = f"the mirror {url} is on the job's own machine, and would be lost with it"
    if Path(place).absolute().is_relative_to(request.root):
        raise UsageError(f"{problem}. Give a URL, such as s3://bucket/runs.", "launcher")
    Display(verbose=0).warn(f"Unless the job mounts that folder, {problem}.")


def _mount_mode(mount: object) -> str:
    """A plain path or URL is copied. A block is a bucket or a volume, which by default is mounted."""
    return str(mount.get("mode", "MOUNT")).upper() if isinstance(mount, dict) else "COPY"


def _run_script(request: JobRequest, overrides: list[str], may_exec: bool) -> str:
    """Trains from the same folder within the project as here, so that relative paths mean the same."""
    root = request.root
    here = Path.cwd() if Path.cwd().is_relative_to(root) else root
    config = Path(os.path.abspath(request.config))
    if not config.is_relative_to(root):
        raise UsageError(
            f"Only {root} is uploaded, and {request.config} is outside it. Move the config into that folder."
        )
    command = ["python", "-P", "-m", "onward", "train", f"./{os.path.relpath(config, here)}"]
    command += [*overrides, *request.arguments, f"--out={_remote_folder(request, here)}"]
    script = f"exec {shlex.join(command)}" if may_exec else _WITHOUT_EXEC.format(command=shlex.join(command))
    if here == root:
        return script
    subfolder = shlex.quote(f"./{here.relative_to(root)}")
    return _lines(f"cd {subfolder} || exit 2", script)


def _remote_folder(request: JobRequest, here: Path) -> str:
    """Returns the run folder on the job's machine.

    It is always named, since the default might follow the project folder's name, which the upload changes.
    """
    folder = request.folder
    if folder.is_absolute() and folder.is_relative_to(request.root):
        return os.path.relpath(folder, here)
    if folder.is_absolute() and folder.is_relative_to(Path.home()):
        return f"~/{folder.relative_to(Path.home())}"
    return str(folder)


def _install_script(request: JobRequest) -> str:
    """Pins the versions installed beside this Onward, so that a replaced machine computes the same bits."""
    names = [*_required_by(request.extras), "fsspec"]
    scheme = (request.checkpoint.mirror or "").partition("://")[0]
    if scheme in _FILE_SYSTEMS:
        names.append(_FILE_SYSTEMS[scheme])
    packages = {name: name for name in names}
    for name in [*names, *_IF_INSTALLED, *_FILE_SYSTEMS.values()]:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            version = importlib.metadata.version(name).partition("+")[0]  # PyPI has no build such as `+cpu`.
            extra = f"[{EXTRAS[request.platform]}]" if name == "jax" and request.platform in EXTRAS else ""
            packages[name] = f"{name}{extra}=={version}"
    arguments = list(packages.values())
    if (request.root / "requirements.txt").is_file():
        arguments += ["-r", "requirements.txt"]
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return _lines(
        "set -e",
        "python3 -m pip install --quiet uv",
        f"python3 -m uv venv --quiet --seed --allow-existing --python {python} {_HOME}/env",
        f"python3 -m uv pip install --quiet --python {_HOME}/env {shlex.join(arguments)}",
        f"source {_HOME}/env/bin/activate",
    )


def _required_by(extras: Collection[str]) -> list[str]:
    """Returns the names of the packages that Onward needs, with these of its extras."""
    names = []
    for line in importlib.metadata.requires("onward") or []:
        extra = re.search(r"extra == .([\w-]+)", line)
        if not extra or extra[1] in extras:
            names.append(re.split(r"[^\w.-]", line)[0])
    return names


def _lines(*parts: str) -> str:
    return "".join(f"{part.rstrip()}\n" for part in parts if part)
