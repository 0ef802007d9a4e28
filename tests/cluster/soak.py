"""Kills a group of four processes with FSDP again and again: `python -m tests.cluster.soak --kills 30`."""

import argparse
import collections
import logging
import random
import signal
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import onward
from tests.cluster.groups import assert_gone, copy_project, outcome, train
from tests.crash.killing import phase_after
from tests.support import finish, logged, record_of

PROCESSES = 4
STEPS_PER_KILL = 36

# A kill comes a random while after a line of `--verbose` output: the line's start, and the longest wait.
AIMS = {"saving": 0.05, "step": 0.1, "compiling": 0.5}


def kill(folder, arguments, rng, aim, victim):
    """Kills the process `victim`, or all of them. Returns what it hit, and how long the rest took to end."""
    supervisor = train(folder, "--processes", PROCESSES, "--verbose", *arguments)
    lines = []
    cues_left = 1 if aim == "compiling" else rng.randint(1, 3)
    with supervisor:
        while cues_left:
            lines.append(supervisor.stderr.readline())
            assert lines[-1], "".join(lines)
            cues_left -= lines[-1].startswith(aim)
            if len(lines) == 1:
                members = psutil.Process(supervisor.pid).children()
                members.sort(key=lambda member: member.cmdline()[-1])
        time.sleep(rng.uniform(0, AIMS[aim]))
        for member in members if victim is None else [members[victim]]:
            member.send_signal(signal.SIGKILL)
        killed_at = time.monotonic()
        lines += supervisor.stderr.readlines()
    assert supervisor.returncode == 1, "".join(lines)
    assert not any("damaged" in line or "missing" in line for line in lines), "".join(lines)
    assert_gone(members)
    return phase_after(lines), time.monotonic() - killed_at


def soak(home, kills, seed):
    """Returns the victim, the phase and the seconds to end for each kill, once the run has passed."""
    rng = random.Random(seed)
    steps = STEPS_PER_KILL * (kills + 1)
    arguments = [f"duration={steps}"]
    twin = copy_project(home / "twin")
    folder = copy_project(home / "killed")
    finish(train(twin, "--processes", PROCESSES, *arguments))
    hits = []
    for number in range(kills):
        aim = "saving" if number % 2 == 0 else rng.choice(list(AIMS))
        victim = None if number % 3 == 2 else rng.randrange(PROCESSES)
        hits.append((victim, *kill(folder, arguments, rng, aim, victim)))
    finish(train(folder, "--processes", PROCESSES, *arguments))
    assert outcome(folder / "run") == outcome(twin / "run")
    assert not list(folder.glob("run/**/*.partial"))

    longer = f"duration={steps + 20}"
    finish(train(folder, "--processes", 2, longer))
    finish(train(twin, "--processes", PROCESSES, longer))
    assert record_of(folder / "run")["starts"][-1]["from_step"] == steps
    np.testing.assert_allclose(
        logged(folder / "run")[-2]["val/loss"], logged(twin / "run")[-2]["val/loss"], 1e-3
    )
    for name, weight in onward.load_weights(twin / "run").items():
        np.testing.assert_allclose(onward.load_weights(folder / "run")[name], weight, rtol=1e-3, atol=1e-5)
    return hits


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # It warns of every restart.
    with tempfile.TemporaryDirectory() as scratch:
        hits = soak(Path(scratch), options.kills, options.seed)
    kinds = collections.Counter(("all" if victim is None else "one", phase) for victim, phase, _ in hits)
    for (victims, phase), count in sorted(kinds.items()):
        print(f"{count} kills of {victims} of the processes, while {phase}")
    print(f"The others ended within {max(seconds for _, _, seconds in hits):.1f} s of a kill.")
    print("The run ended with its twin's bits, and went on with two processes.")
