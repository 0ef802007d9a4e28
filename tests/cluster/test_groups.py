import json
import signal
import sys

import numpy as np
import psutil
import pytest

import onward
from tests.cluster.groups import assert_gone, copy_project, free_port, members, outcome, slow_down, train
from tests.support import finish, logged, record_of, saved_steps, start, tensorboard_of

pytestmark = pytest.mark.slow


def lines(file):
    return file.read_text().splitlines()


def assert_agree(run, other):
    assert logged(run) == [pytest.approx(row, rel=1e-3) for row in logged(other)]
    for name, weight in onward.load_weights(run).items():
        np.testing.assert_allclose(weight, onward.load_weights(other)[name], rtol=1e-3, atol=1e-5)


def test_a_group_agrees_with_one_process_reads_its_own_rows_and_writes_once(left_alone, folder):
    group, out, err = left_alone
    finish(train(folder))
    assert_agree(group / "run", folder / "run")
    assert not out and err.count("2 x cpu in 2 processes") == err.count("finished") == 1
    assert lines(group / "run/notes.txt") == lines(folder / "run/notes.txt")
    for name, rows in outcome(folder / "run")[3].items():
        for own, groups in zip(rows, outcome(group / "run")[3][name], strict=True):
            assert (own["index"], own["id"]) == (groups["index"], groups["id"])
            assert own["loss"] == pytest.approx(groups["loss"], rel=1e-2, abs=1e-4)
    batches = [row["id"] for row in outcome(folder / "run")[3]["train.jsonl"]]
    # Before these, each has looked at the first batch, and one of them has measured the lengths.
    for process, measured in enumerate([100, 0]):
        own = [name for batch in batches for name in batch[4 * process : 4 * process + 4]]
        assert lines(group / f"reads-{process}")[measured + 2 * 8 :] == own


def test_sigterm_to_any_one_saves_one_step_and_only_loopback_is_used(left_alone, folder):
    slow_down(folder)
    supervisor = train(folder, "--processes", 2, "--restarts", 3)
    processes = members(folder, supervisor)
    addresses = {each.laddr.ip for process in processes for each in process.net_connections("tcp")}
    assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1"}
    processes[1].terminate()
    err = finish(supervisor, 143)[1]
    (stop,) = record_of(folder / "run")["starts"]
    assert stop["state"] == "interrupted" and saved_steps(folder / "run")[-1] == stop["to_step"] < 60
    assert "To resume: onward resume run --processes=2" in err
    assert_gone(processes)
    (folder / "order-1").unlink()
    finish(start(sys.executable, "-m", "onward", "resume", "run", "--processes=2", cwd=folder))
    assert outcome(folder / "run") == outcome(left_alone[0] / "run")


def test_a_group_whose_processes_are_killed_is_restarted_and_ends_with_the_same_bits(left_alone, folder):
    slow_down(folder)
    supervisor = train(folder, "--processes", 2, "--restarts", 2, "--fresh")
    for victim in (1, 0):
        processes = members(folder, supervisor)
        processes[victim].kill()
        assert_gone(processes)
    (folder / "order-1").unlink()
    err = finish(supervisor)[1]
    for said in (
        "Process 1 was killed by SIGKILL",
        "Restarting from the latest checkpoint in 1 s (restart 1 of 2)",
        "Process 0 was killed",
        "Restarting from the latest checkpoint in 2 s (restart 2 of 2)",
    ):
        assert said in err
    assert [start["from_step"] > 0 for start in record_of(folder / "run")["starts"]] == [False, True, True]
    assert outcome(folder / "run") == outcome(left_alone[0] / "run")


@pytest.mark.parametrize(
    ("order", "said"),
    [
        ("raise", ["In process 1: Traceback", "OSError: the disk hiccuped", "Process 1 failed with code 1"]),
        ("9999", ["no progress for 20 seconds. Process 1 is in jitter", "Process 0 is in library code"]),
        (signal.SIGSTOP, ["Stopping the processes that are still running: 1"]),
    ],
)
def test_when_one_fails_or_stalls_all_end_with_a_reason(order, said, folder):
    slow_down(folder)
    supervisor = train(folder, "--processes", 2, "stall_timeout=20 seconds", "duration=9999")
    processes = members(folder, supervisor)
    if isinstance(order, str):
        (folder / "order-1").write_text(order)
    else:
        processes[1].send_signal(order)
    err = finish(supervisor, 1)[1]
    assert all(part in err for part in said), err
    assert_gone(processes)
    assert onward.load_weights(folder / "run")


def test_no_process_outlives_a_killed_supervisor(folder):
    supervisor = train(folder, "--processes", 2, "duration=9999", "data.workers=0")
    processes = members(folder, supervisor)
    assert set(processes) == set(psutil.Process(supervisor.pid).children())
    supervisor.kill()
    finish(supervisor, -signal.SIGKILL)
    assert_gone(processes)


def test_a_bad_config_and_divergence_are_said_once_and_never_retried(folder):
    err = finish(train(folder, "--processes", 2, "--restarts", 2, "data.batch_size=7", "-q"), 2)[1]
    problem = "A batch of 7 can't be split evenly across 2 devices. Use a batch size of 6 or 8."
    assert err.count(problem) == len(err.splitlines()) == 1
    supervisor = train(folder, "--processes", 2, "--restarts", 2, "duration=9999")
    members(folder, supervisor)
    (folder / "order-1").write_text("nan")
    err = finish(supervisor, 1)[1]
    assert err.count("The field 'x' is NaN or infinite") == 1 and "Restart" not in err
    (stop,) = record_of(folder / "run")["starts"]
    assert stop["state"] == "failed" and saved_steps(folder / "run")[-1] == stop["to_step"]


def test_hosts_without_a_shared_disk_join_by_address_share_a_clock_and_go_on_in_another_layout(
    left_alone, tmp_path
):
    hosts = [copy_project(tmp_path / name) for name in ("first", "second")]

    def run(*arguments, code):
        group = ["--coordinator", f"127.0.0.1:{free_port()}", "--processes", 2]
        started = [train(host, *group, "--process-id", index, *arguments) for index, host in enumerate(hosts)]
        return [finish(process, code)[1] for process in started]

    slow_down(hosts[1])
    errs = run("time_limit=1 second", "checkpoint.every=0.2 seconds", code=75)
    assert "Stopped by the time limit" in errs[0] and not errs[1]
    (hosts[1] / "order-1").unlink()
    tensor = "sharding={fsdp: true, mesh: {model: 2}, rules: {hidden/kernel: [null, model]}}"
    assert "4 x cpu in 2 processes, as {data: 2, model: 2}" in run("--devices", 2, tensor, code=0)[0]
    assert not (hosts[1] / "run").exists()
    assert_agree(hosts[0] / "run", left_alone[0] / "run")
    # One device can't form that mesh, and evaluates all the same.
    out = finish(start(sys.executable, "-m", "onward", "eval", "run", "--json", cwd=hosts[0]))[0]
    assert json.loads(out)["val/loss"] == pytest.approx(logged(hosts[0] / "run")[-2]["val/loss"], rel=1e-4)


PROGRAM = """
import json, sys
import jax, numpy as np, onward
from onward.cluster.join import _keep_to_loopback
from tests.support import Net, blobs, classify

index = int(sys.argv[2])
jax.distributed.initialize(
    sys.argv[1], 2, index, cluster_detection_method="deactivate", coordinator_bind_address=sys.argv[1]
)
_keep_to_loopback()

def stream():
    data = blobs(48)
    return ({name: rows[i] for name, rows in data.items()} for i in range(48))

def mix(batch, rng):
    return batch | {"x": batch["x"] + 0.1 * batch["x"][rng.permutation(8)]}

def use(**layout):
    def make():
        return onward.Trainer(Net, classify, onward.optimizer("momentum", 0.1), microbatches=2, **layout)
    trainer = make()
    trainer.step(blobs(8), lr=0.2)
    trainer.fit(blobs(), batch_size=8, duration=4, transform=mix, verbose=0)
    trainer.fit(blobs(), batch_size=8, duration=7, workers=1, verbose=0)
    if "sharding" in layout:
        drawing = [lambda run: {"kernel": onward.images(run.model.hidden.kernel[...])}]
        details = {"log": {"histograms": 1, "profile": 2}, "callbacks": drawing, "out": "run", "verbose": 0}
        make().fit(blobs(), batch_size=8, duration=2, **details)
    history = trainer.fit(stream, batch_size=8, duration=10, eval={"val": blobs(11)}, verbose=0)
    if "sharding" in layout:
        trainer.save("saved")
    (other := make()).restore("saved")
    outputs = other.predict(blobs(11), batch_size=8).ravel().tolist()
    return [history[-1]["val/loss"], other.evaluate(blobs(11), 8)["loss"], *outputs]

results = {"together": use(sharding="fsdp")}
results["alone"] = use(devices=jax.local_devices())
trainer = onward.Trainer(Net, classify, onward.optimizer("sgd", 0.1))
alone = onward.Trainer(Net, classify, devices=jax.local_devices())
for name, mistake in {
    "saving": lambda: alone.save(f"alone-{index}"),
    "weights": lambda: onward.Trainer({"w": np.full(4, float(index))}, classify),
    "data": lambda: trainer.fit(blobs(40 + index), batch_size=8, duration=1),
    "metric": lambda: trainer.fit(blobs(), batch_size=8, duration=1, early_stopping=f"set{index}/loss"),
}.items():
    try:
        mistake()
    except onward.OnwardError as error:
        results[name] = str(error)
json.dump(results, open(f"results-{index}.json", "w"))
"""


def test_a_python_program_that_has_joined_a_group_trains_with_it(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    for process in [start(sys.executable, "-c", PROGRAM, address, index, cwd=tmp_path) for index in (0, 1)]:
        finish(process)
    first, second = (json.loads((tmp_path / f"results-{index}.json").read_text()) for index in (0, 1))
    assert "only process 0 can save" in second.pop("saving") and not (tmp_path / "alone-1").exists()
    assert first == second and onward.load_weights(tmp_path / "alone-0")
    tags = tensorboard_of(tmp_path / "run").Tags()
    assert tags["images"] == ["kernel"] and "gradients/head/kernel" in tags["histograms"]
    assert "profile" in tags["tensors"]
    assert first["together"] == pytest.approx(first["alone"], rel=1e-4, abs=1e-5)
    assert "In process 1, the checksum of the model's w is" in first["weights"]
    assert "In process 1, data.train.(examples) is 41, but it is 40 in process 0" in first["data"]
    assert "In process 1, early_stopping.metric is 'set1/loss', but it is 'set0/loss' in" in first["metric"]
