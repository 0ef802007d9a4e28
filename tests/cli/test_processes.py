"""What only a real process shows: signals, exit codes, terminals and imports."""

import contextlib
import json
import os
import pty
import re
import signal
import sys
from pathlib import Path

import pytest

import onward
from tests.support import (
    ONWARD,
    fingerprint_of,
    finish,
    logged,
    record_of,
    saved_steps,
    start,
    wait_for,
)

TRAIN = ("train", "project", "--out", "run")

HOOKS = """
import os, pathlib, time
import numpy as np
import model

def pause(place):
    if os.environ.get("PAUSE") == place:
        pathlib.Path("paused").touch()
        time.sleep(600)

class Slow(list):
    def __getitem__(self, index):
        self.append(index)
        if len(self.copy()) > 20:  # Past the trial before training.
            pause("evaluating")
        return {"x": np.full(4, index, np.float32), "y": index % 3}
    def __len__(self):
        return 16

def loss(net, batch):
    pause("compiling")
    return model.loss(net, batch)

def block_saves(run):
    from onward.checkpoint import snapshots
    snapshots.start_writing = lambda *arguments: pause("saving")
"""
HOOKED = (*TRAIN, "loss=project/hooks.py:loss", "data.eval.val=project/hooks.py:Slow")


def status_of(run):
    return json.loads(finish(start(*ONWARD, "status", run, "--json"))[0])


@pytest.fixture
def paused(project, monkeypatch):
    (project / "hooks.py").write_text(HOOKS)
    with contextlib.ExitStack() as processes:

        def run(place, *arguments):
            with monkeypatch.context() as patch:
                patch.setenv("PAUSE", place)
                process = processes.enter_context(start(*ONWARD, *HOOKED, *arguments))
            processes.callback(process.kill)
            wait_for(Path("paused").exists, process)
            return process

        yield run


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_the_update_in_hand_and_says_how_to_go_on(number, project, onward_cli):
    settings = ("duration=1000000", "checkpoint.every=1 hour", "log.every=50", "eval.every=1000000")
    process = start(*ONWARD, *TRAIN, *settings)
    metrics = Path("run/metrics.jsonl")
    wait_for(lambda: metrics.exists() and metrics.stat().st_size, process)
    process.send_signal(number)
    said = finish(process, code=128 + number)[1]
    (step,) = saved_steps("run")
    assert f"at step {step:,}. The run is saved. To resume: onward resume run" in said
    assert "Traceback" not in said
    assert status_of("run")["state"] == "interrupted"

    onward_cli("resume", "run", f"duration={step + 60}", "--accept-changes")
    onward_cli("train", "project", *settings[1:], f"duration={step + 60}")
    assert (fingerprint_of("run"), logged("run")) == (fingerprint_of("runs/project"), logged("runs/project"))


@pytest.mark.slow
def test_a_signal_does_not_wait_for_an_evaluation_and_a_second_process_is_refused(paused, onward_cli):
    process = paused("evaluating")
    assert status_of("run")["state"] == "running" and logged("run")[-1]["step"] == 4
    assert f"process {process.pid}" in finish(start(*ONWARD, *TRAIN, "--fresh"), code=2)[1]
    process.terminate()
    finish(process, code=143)
    assert saved_steps("run") == [5]
    onward_cli(*HOOKED)
    assert [row["step"] for row in logged("run") if "val/loss" in row] == [5, 10, 15, 20]


@pytest.mark.slow
def test_a_signal_before_training_exits_at_once_and_writes_nothing(paused):
    process = paused("compiling")
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in finish(process, code=130)[1]
    assert not Path("run").exists()


@pytest.mark.slow
def test_a_second_ctrl_c_does_not_wait_for_the_save(paused):
    process = paused("saving", "callbacks=[project/hooks.py:block_saves]")

    def press():
        process.send_signal(signal.SIGINT)
        return process.poll() is not None

    wait_for(press)
    assert "Traceback" not in finish(process, code=130)[1]
    status = status_of("run")
    assert (status["state"], status["reason"], status["checkpoints"]) == ("interrupted", "killed", [])


@pytest.mark.slow
def test_the_time_limit_exits_with_75(project):
    said = finish(start(*ONWARD, *TRAIN, "duration=1e7", "time_limit=1 second"), code=75)[1]
    assert "time limit" in said and "onward resume run" in said
    assert record_of("run")["state"] == "interrupted" and saved_steps("run")[-1] > 0


@pytest.mark.slow
def test_a_terminal_gets_a_live_bar(project, monkeypatch):
    monkeypatch.setenv("TERM", "xterm"), monkeypatch.setenv("COLUMNS", "120")
    screen, terminal = pty.openpty()
    settings = ("duration=9000", "eval.every=1000", "checkpoint.every=1000")
    process, shown = start(*ONWARD, *TRAIN, *settings, stderr=terminal), b""
    os.close(terminal)
    with contextlib.suppress(OSError), os.fdopen(screen, "rb", buffering=0) as reader:
        while part := reader.read(4096):
            shown += part
    finish(process)
    text = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", shown.decode())
    assert re.search(r"━.* step [\d,]+/9,000 +epoch [\d.]+ +[\d,]+ examples/s +\d+:\d\d left", text)
    assert re.search(r"train/loss [\d.]+ .*lr 0.01", text) and "finished  at step 9,000" in text
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l")  # The cursor is back.


def test_help_version_and_status_never_import_jax(project, onward_cli):
    onward_cli(*TRAIN, "duration=1")
    for command in (["--help"], ["train", "--help"], ["status", "run"], ["--version"]):
        out, imports = finish(start(sys.executable, "-X", "importtime", "-m", "onward", *command))
        assert "| onward.cli.app" in imports and " jax" not in imports
    assert out == f"onward {onward.__version__}\n"


GUEST = """
import asyncio, logging, os, random, signal, sys, warnings
import jax, numpy as np, optax, rich.console  # Importing Rich draws a random number.

def settings():
    signals = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    generators = random.getstate(), np.random.get_state()[1].tolist()
    logs = list(logging.root.handlers), logging.root.level, sys.excepthook, sys.unraisablehook
    return signals, generators, logs, dict(os.environ), asyncio.get_event_loop(), jax.config.values

def no_pickle(event, arguments):
    if event == "pickle.find_class":
        os._exit(9)

asyncio.set_event_loop(asyncio.new_event_loop())
jax.devices()
before = settings()
sys.addaudithook(no_pickle)
import onward

assert onward.load_weights("run")["head/bias"].shape == (3,)
assert not {"model", "helpers", "tensorflow", "torch"} & set(sys.modules)
for duration in (1, 2):
    trainer = onward.Trainer({"w": 1.0}, lambda model, batch: model["w"] * batch["x"], optax.adam(1.0))
    trainer.fit([{"x": 1.0}], batch_size=1, duration=duration, out="guest", callbacks=[lambda run: None])
assert not {"flax", "pyarrow"} & set(sys.modules)  # Importing them would delay the start.
for old, new in zip(before, settings()):
    assert old == new, (old, new)
"""


@pytest.mark.slow
def test_onward_is_a_guest_that_unpickles_nothing_and_reads_weights_without_the_users_code(
    project, onward_cli
):
    onward_cli(*TRAIN, "duration=1")
    finish(start(sys.executable, "-c", GUEST))
    assert saved_steps("guest") == [1, 2]


NOTEBOOK = """
import numpy as np, onward
trainer = onward.Trainer({"w": 1.0}, lambda model, batch: model["w"] * batch["x"], onward.optimizer("sgd"))
trainer.fit({"x": np.ones(8)}, batch_size=2, duration=10**8, out="run")
"""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")  # Jupyter's own
def test_a_notebook_gets_one_updating_output_and_a_usable_trainer_after_an_interrupt(project):
    from jupyter_client.manager import KernelManager

    manager, messages = KernelManager(transport="ipc"), []
    manager.start_kernel()
    client = manager.client()

    def note(message):
        messages.append(message["msg_type"])
        if messages[-1] == "update_display_data" and messages.count(messages[-1]) == 2:
            assert "examples/s" in message["content"]["data"]["text/plain"]
            manager.interrupt_kernel()

    try:
        client.start_channels()
        client.wait_for_ready(120)
        reply = client.execute_interactive(NOTEBOOK, output_hook=note, timeout=180)["content"]
        assert (reply["ename"], messages.count("display_data")) == ("KeyboardInterrupt", 1)
        check = (
            f"trainer.step({{'x': np.ones(2)}}); assert trainer.steps_done == {saved_steps('run')[-1]} + 1"
        )
        assert client.execute_interactive(check, timeout=180)["content"]["status"] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
