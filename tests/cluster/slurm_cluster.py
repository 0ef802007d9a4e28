"""A real Slurm of one node, in network and process namespaces of its own. It needs root."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support import start, wait_for

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "ip")
_APART = ("unshare", "--net", "--pid", "--mount-proc", "--kill-child")

_CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={home}/munge,cred_expire=5
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
SlurmctldLogFile={home}/slurmctld.log
SlurmdLogFile={home}/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""

# Names resolve only where some address other than 127.0.0.1 is up.
_START = """\
set -e
ip link set lo up
ip address add 127.0.0.2/8 dev lo
head -c 1024 /dev/urandom > key && chmod 600 key
munged --force --key-file=$PWD/key --socket=$PWD/munge \\
    --pid-file=$PWD/munge.pid --log-file=$PWD/munge.log --seed-file=$PWD/seed
slurmctld
slurmd
touch started
sleep infinity
"""


class Cluster:
    def __init__(self, home, process):
        self._enter = ["nsenter", f"--net=/proc/{process.pid}/ns/net"]
        self._environment = os.environ | {"SLURM_CONF": str(home / "slurm.conf")}

    def run(self, *command, cwd=None):
        command = [*self._enter, *map(str, command)]
        done = subprocess.run(
            command, cwd=cwd, env=self._environment, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def start(self, *command):
        return start(*self._enter, *command, env=self._environment)

    def job(self, number, field):
        return self.run(
            "squeue", "--noheader", "--states=all", "--jobs", number, "--Format", f"{field}:0"
        ).strip()


def is_possible():
    return (
        all(map(shutil.which, PROGRAMS))
        and os.geteuid() == 0
        and not subprocess.run([*_APART, "true"]).returncode
    )


@contextlib.contextmanager
def slurm_cluster():
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:  # Short, for the sockets in it.
        home, host = Path(folder), os.uname().nodename.partition(".")[0]
        (home / "slurm.conf").write_text(_CONFIG.format(home=home, host=host))
        (home / "spool").mkdir()
        # Whatever runs in the process namespace ends with this one process. In a session of its own, no
        # signal to a process group can reach out of it.
        command = [*_APART, "bash", "-c", _START]
        with subprocess.Popen(
            command,
            cwd=home,
            env=os.environ | {"SLURM_CONF": str(home / "slurm.conf")},
            start_new_session=True,
        ) as process:
            try:
                wait_for((home / "started").exists, process)
                cluster = Cluster(home, process)
                wait_for(lambda: cluster.run("sinfo", "--noheader", "--format=%T").strip() == "idle", process)
                yield cluster
            finally:
                process.kill()
