"""Real processes, and a moto server on loopback in place of S3."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import urllib.request

import pytest

from tests.cluster.groups import copy_project, free_port, outcome, train
from tests.support import ONWARD, ROOT, finish, record_of, start, wait_for

pytestmark = pytest.mark.slow

URL = "s3://bucket/runs/first"


def settings_for(port):
    own = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("AWS_") and "proxy" not in name.lower()
    }
    return own | {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",
    }


@pytest.fixture
def s3():
    """The server's process, and the variables that lead to it."""
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, env=settings_for(port), stderr=subprocess.DEVNULL) as server:
        try:

            def is_up():
                with socket.socket() as probe:
                    return not probe.connect_ex(("127.0.0.1", port))

            wait_for(is_up)
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            opener.open(urllib.request.Request(f"http://127.0.0.1:{port}/bucket", method="PUT")).close()
            yield server, settings_for(port)
        finally:
            server.kill()


def test_a_run_outlives_two_machines_and_is_watched_and_read_by_its_url(s3, tmp_path):
    server, variables = s3

    def command(*arguments):
        return start(*ONWARD, *arguments, env=variables, cwd=tmp_path)

    def status():
        return json.loads(finish(command("status", URL, "--json"))[0])

    def machine(name, *arguments, pause="0.02"):
        folder = copy_project(tmp_path / name)
        (folder / "order-0").write_text(pause)
        return train(folder, f"checkpoint.mirror={URL}", *arguments, env=variables)

    def read_until(process, words):
        assert any(words in line for line in process.stderr)

    killed = machine("killed", "--verbose")
    read_until(killed, "mirrored step 9")
    read_until(killed, "mirroring step")
    killed.kill()
    finish(killed, -signal.SIGKILL)
    shutil.rmtree(tmp_path / "killed")
    assert status()["step"] >= 9

    warned = machine("warned", "--verbose")
    read_until(warned, "saved step")
    warned.terminate()
    finish(warned, 143)
    assert (status()["state"], status()["step"]) == (
        "interrupted",
        record_of(tmp_path / "warned/run")["starts"][1]["to_step"],
    )
    shutil.rmtree(tmp_path / "warned")

    watcher = command("eval", URL, "--watch", "--json", "--patience", "3 minutes")
    finish(machine("last", pause="0"))
    finish(train(copy_project(tmp_path / "alone")))
    assert outcome(tmp_path / "last/run") == outcome(tmp_path / "alone/run")
    assert status() == json.loads(finish(command("status", "last/run", "--json"))[0])
    watched = [json.loads(line) for line in finish(watcher)[0].splitlines()]
    assert watched[-1] == {"step": 60} | json.loads(finish(command("eval", URL, "--json"))[0])
    assert len((tmp_path / "first-evaluations.jsonl").read_text().splitlines()) == len(watched)

    # A server that takes requests and never answers: training goes on, and SIGTERM doesn't wait for ever.
    stuck = machine("last", "duration=9999", "checkpoint.mirror_wait=2 seconds", "--verbose")
    read_until(stuck, "saved step")
    server.send_signal(signal.SIGSTOP)
    for _ in range(2):
        read_until(stuck, "saved step")
    stuck.terminate()
    read_until(stuck, "is behind")
    finish(stuck, 143)


def test_an_empty_disk_never_starts_anew_without_its_server_or_its_bucket(s3, tmp_path):
    folder = copy_project(tmp_path)
    for url, variables in ((URL, settings_for(free_port())), ("s3://misspelt/first", s3[1])):
        err = finish(train(folder, f"checkpoint.mirror={url}", env=variables), 1)[1]
        assert "can't be reached" in err and "won't start from scratch" in err and "Traceback" not in err
        assert not (folder / "run").exists()


def test_a_url_with_wildcards_deletes_its_own_files_and_no_others(s3, tmp_path):
    script = """
import pathlib
from onward.runs.mirror.store import Store

stores = [Store(f"s3://bucket/{name}") for name in ("run[12]", "run*", "run1")]
for store in stores:
    store.put(pathlib.Path("/dev/null"), "checkpoints/1/file")
for store in stores[:2]:
    assert store.files("checkpoints") == ["1/file"]
    store.remove("checkpoints/1")
print([store.files("checkpoints") for store in stores])
"""
    out, _ = finish(start(sys.executable, "-c", script, env=s3[1]))
    assert out.strip() == "[[], [], ['1/file']]"


def test_the_pieces_of_a_killed_upload_are_deleted_and_no_one_else_s(s3, tmp_path):
    script = """
import s3fs
from tests.support import blobs, line_trainer

system = s3fs.S3FileSystem()
for key in ("runs/first/large.bin", "runs/first-too/large.bin"):
    system.call_s3("create_multipart_upload", Bucket="bucket", Key=key)
checkpoint = {"mirror": "s3://bucket/runs/first"}
line_trainer().fit(blobs(), batch_size=8, duration=1, out="run", checkpoint=checkpoint, verbose=0)
print([upload["Key"] for upload in system.list_multipart_uploads("bucket")])
"""
    out, _ = finish(start(sys.executable, "-c", script, env=s3[1] | {"PYTHONPATH": str(ROOT)}, cwd=tmp_path))
    assert out.strip() == "['runs/first-too/large.bin']"
