"""A SkyPilot task: a managed job on machines of its own, or a job on a cluster that exists."""

import contextlib
import importlib.metadata
import os
import re
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any

from pydantic import Field

from onward.cluster.launcher import Launcher, Order, Submission, check_installed, hand_over
from onward.cluster.supervisor import LAUNCH
from onward.config.document import dump_yaml
from onward.errors import UsageError
from onward.logs.display import Display
from onward.settings import describe

_HOME = "~/.onward"
_JAX = {"gpu": "jax[cuda12]", "tpu": "jax[tpu]"}
_FILE_SYSTEMS = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
_IF_INSTALLED = ("equinox", "keras", "fsspec", "google-crc32c", "huggingface-hub", "pillow", "pyarrow")


class SkyPilot(Launcher):
    spot: bool = Field(True, description="Whether the machines may be preempted, and so are cheaper.")
    cluster: str | None = Field(
        None,
        pattern=r"^\w[\w.-]*$",
        description="Runs on this cluster, which has Onward installed, and starts none.",
    )

    def prepare(self, order: Order) -> Submission:
        given = self.passed_on(("run", "workdir"))
        resources, variables, mounts = (_block(given, key) for key in ("resources", "envs", "file_mounts"))
        task = {
            "name": order.name,
            "workdir": str(order.root),
            **given,
            "envs": variables | {LAUNCH: order.launch},
        }
        if self.cluster:
            for key in {"spot", "file_mounts"} & self.model_fields_set:
                raise UsageError("it has no effect on a cluster that exists. Remove it.", f"launcher.{key}")
            task["run"] = _lines("set -e", self.setup, _run(order))
        else:
            _check_managed(order, resources)
            _check_mirror_lasts(order, mounts)
            # A run that saved on SIGTERM or at its time limit goes on too, even if its machine is up.
            task["resources"] = {
                "use_spot": self.spot,
                "job_recovery": {"recover_on_exit_codes": [75, 143]},
            } | resources
            task["file_mounts"] = mounts | {f"{_HOME}/src/onward": str(Path(__file__).parent.parent)}
            task["setup"] = _lines(_install(order), self.setup)
            # What isn't uploaded when the job ends is lost with its machine.
            patient = [] if order.checkpoint.mirror_wait else ["checkpoint.mirror_wait=1 hour"]
            task["run"] = _lines(
                f"export PATH={_HOME}/env/bin:$PATH PYTHONPATH={_HOME}/src", _run(order, *patient)
            )
        command = ["sky", "exec", self.cluster] if self.cluster else ["sky", "jobs", "launch"]
        # SkyPilot reads YAML 1.1, in which `no` and `1:30` are text only in quotes.
        text = f"# {' '.join(command)} --detach-run task.yaml\n{dump_yaml(task, version=(1, 1))}"

        def submit() -> None:
            check_installed("sky", "Install SkyPilot, and run `sky check`.")
            # SkyPilot shows the price and asks, where there is somebody to answer.
            unasked = [] if self.cluster or sys.stdin.isatty() else ["--yes"]
            with tempfile.TemporaryDirectory() as folder:
                (file := Path(folder, "task.yaml")).write_text(text)
                hand_over([*command, "--detach-run", *unasked, str(file)])

        return Submission(text, submit)


def _block(given: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(block := given.get(key, {}), dict):
        raise UsageError(
            f"expected a mapping of names to values, but got {describe(block)}.", f"launcher.{key}"
        )
    return block


def _check_managed(order: Order, resources: dict[str, Any]) -> None:
    if order.checkpoint.mirror is None:
        problem = (
            "a managed job's machines are released at its end, or sooner, and the run would go with them."
        )
        raise UsageError(f"{problem} Add mirror_dir: s3://bucket/runs to the environment.", "launcher")
    if "use_spot" in resources:
        raise UsageError("Onward sets this from launcher.spot. Use that.", "launcher.resources.use_spot")
    if order.platform is None:
        raise UsageError("it decides which JAX is installed. Add it: cpu, gpu or tpu.", "platform")
    if order.platform != "cpu" and not resources.keys() & {
        "accelerators",
        "instance_type",
        "any_of",
        "ordered",
    }:
        example = {"gpu": "A100:8", "tpu": "tpu-v6e-8"}[order.platform]
        raise UsageError(
            f"it asks for no {order.platform.upper()}. Add accelerators: {example}, say.",
            "launcher.resources",
        )


def _check_mirror_lasts(order: Order, mounts: dict[str, Any]) -> None:
    url = order.checkpoint.mirror or ""
    if "://" in (place := url.removeprefix("file://")) or any(map(Path(place).is_relative_to, mounts)):
        return
    problem = f"the mirror {url} is on the job's own machine, and would be lost with it"
    if Path(place).absolute().is_relative_to(order.root):
        raise UsageError(f"{problem}. Give a URL, such as s3://bucket/runs.", "launcher")
    Display(0).warn(f"Unless the job mounts that folder, {problem}.")


def _run(order: Order, *overrides: str) -> str:
    """From the same folder within the project, so that relative paths mean the same."""
    here = Path.cwd() if Path.cwd().is_relative_to(order.root) else order.root
    config = Path(os.path.abspath(order.config))
    if not config.is_relative_to(order.root):
        raise UsageError(f"Only {order.root} is uploaded, and {order.config} is outside it. Move it there.")
    command = [
        "python",
        "-P",
        "-m",
        "onward",
        "train",
        f"./{os.path.relpath(config, here)}",
        *overrides,
        *order.arguments,
        f"--out={_folder_there(order, here)}",
    ]
    change = f"cd {shlex.quote(f'./{here.relative_to(order.root)}')} || exit 2" if here != order.root else ""
    return _lines(change, f"exec {shlex.join(command)}")


def _folder_there(order: Order, here: Path) -> str:
    """Always named, since the default might follow the project folder's name, which the upload changes."""
    if not order.folder.is_absolute():
        return str(order.folder)
    if order.folder.is_relative_to(order.root):
        return os.path.relpath(order.folder, here)
    is_at_home = order.folder.is_relative_to(Path.home())
    return f"~/{order.folder.relative_to(Path.home())}" if is_at_home else str(order.folder)


def _install(order: Order) -> str:
    """This very Onward and the versions beside it, so that a replaced machine computes the same bits."""
    required = [
        re.split(r"[^\w.-]", line)[0]
        for line in importlib.metadata.requires("onward") or ()
        if ";" not in line
    ]
    store = _FILE_SYSTEMS.get((order.checkpoint.mirror or "").partition("://")[0])
    packages = {name: name for name in [*required, "fsspec", *filter(None, [store])]}
    for name in [*packages, *_IF_INSTALLED, *_FILE_SYSTEMS.values()]:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            shown = _JAX.get(order.platform or "", name) if name == "jax" else name
            packages[name] = f"{shown}=={importlib.metadata.version(name)}"
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    own = ["-r", "requirements.txt"] if (order.root / "requirements.txt").is_file() else []
    return _lines(
        "set -e",
        "python3 -m pip install --quiet uv",
        f"python3 -m uv venv --quiet --seed --allow-existing --python {python} {_HOME}/env",
        f"python3 -m uv pip install --quiet --python {_HOME}/env {shlex.join([*packages.values(), *own])}",
        f"source {_HOME}/env/bin/activate",
    )


def _lines(*parts: str) -> str:
    return "".join(f"{part.rstrip()}\n" for part in parts if part)
