import json
import os
import time

import pytest

from tests.cluster import slurm_cluster
from tests.cluster.groups import copy_project, outcome, slow_down
from tests.cluster.test_environments import NASTY
from tests.support import ONWARD, record_of, saved_steps, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def slurm():
    if not slurm_cluster.is_possible() and not os.environ.get("ONWARD_REQUIRE_SLURM"):
        pytest.skip("It needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2.")
    with slurm_cluster.slurm_cluster() as cluster:
        yield cluster


def submit(slurm, folder, *arguments, **launcher):
    block = {"out_dir": ".", "launcher": {"name": "slurm", "ntasks": 2, "comment": NASTY + "\\"} | launcher}
    (folder / "envs.yaml").write_text(json.dumps({NASTY: block}))
    return slurm.run(
        *ONWARD, "train", "config.yaml", "--out", "run", "--env", NASTY, *arguments, cwd=folder
    ).split()[-1]


def starts(folder):
    return record_of(folder / "run")["starts"] if (folder / "run/run.json").exists() else []


def wait_for_a_save(folder, start):
    def has_saved():
        found = starts(folder)
        return (
            len(found) == start
            and (record_of(folder / "run")["latest_checkpoint"] or 0) > found[-1]["from_step"]
        )

    wait_for(has_saved)


def wait_for_state(slurm, job, state):
    wait_for(lambda: time.sleep(0.3) or slurm.job(job, "State") == state)


def test_a_job_of_two_tasks_that_is_warned_and_then_requeued_ends_with_the_same_bits(
    slurm, left_alone, tmp_path
):
    folder = copy_project(tmp_path / NASTY)
    slow_down(folder)
    job = submit(slurm, folder, "--fresh")
    wait_for_a_save(folder, start=1)
    assert slurm.job(job, "Comment") == NASTY + "\\"
    slurm.run("scancel", "--signal=TERM", f"{job}.0")  # What the warning does. The job requeues itself.
    wait_for_a_save(folder, start=2)
    slurm.run("scontrol", "requeue", job)  # What preemption does.
    wait_for(lambda: "state" in starts(folder)[1] or len(starts(folder)) == 3)
    (folder / "order-1").unlink()
    wait_for_state(slurm, job, "COMPLETED")
    log = (folder / "run.log").read_text()
    assert [start.get("state") for start in starts(folder)] == ["interrupted", "interrupted", "finished"], log
    assert [start["from_step"] for start in starts(folder)[1:]] == [
        start["to_step"] for start in starts(folder)[:2]
    ]
    assert log.count("2 x cpu in 2 processes") == 3 and not list(tmp_path.rglob("ran"))
    assert outcome(folder / "run") == outcome(left_alone[0] / "run")


def test_the_time_limits_own_warning_requeues_and_a_cancelled_job_saves_and_stays_cancelled(slurm, folder):
    slow_down(folder)
    job = submit(slurm, folder, "duration=9999", time=60, warning="10 minutes")
    wait_for_a_save(folder, start=1)
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=5")  # Brings the warning forward.
    wait_for(lambda: "state" in starts(folder)[0])
    wait_for_state(slurm, job, "PENDING")
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    wait_for_a_save(folder, start=2)
    (folder / "order-1").write_text("1")  # So that the save comes seconds after the signal.
    slurm.run("scancel", job)
    wait_for_state(slurm, job, "CANCELLED")
    assert (folder / "run.log").read_text().count("Stopped by SIGTERM") == 2
    assert [start.get("reason") for start in starts(folder)] == ["SIGTERM", "SIGTERM"]
    assert (
        saved_steps(folder / "run")[-1] == starts(folder)[-1]["to_step"]
        and slurm.job(job, "RestartCnt") == "1"
    )
