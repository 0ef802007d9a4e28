"""The long crash test: `python -m tests.crash.soak --kills 200`."""

import argparse
import collections
import itertools
import logging
import random
import sys
import tempfile
from pathlib import Path

from tests.crash.killing import AIMS, CONFIG, PHASES, kill, run_to_the_end, train

WEIGHTS = {"start-up": 1, "compiling": 1, "anywhere": 7, "evaluating": 3, "saving": 5, "deleting": 3}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # Its reader remarks on every restart.
    rng, phases = random.Random(options.seed), collections.Counter()
    home = Path(tempfile.mkdtemp(prefix="onward-soak-"))
    print(f"The runs are in {home}.", flush=True)

    for seed in itertools.count():
        run, before = home / f"killed-{seed}", phases.total()
        config = PHASES if seed % 2 else CONFIG
        expected = run_to_the_end(home / f"alone-{seed}", f"seed={seed}", config=config)
        while phases.total() < options.kills:
            (aim,) = rng.choices(list(AIMS), [WEIGHTS[aim] for aim in AIMS])
            workers = f"data.workers={rng.choice([0, 0, 1, 2])}"
            if (phase := kill(train(run, f"seed={seed}", workers, config=config), aim, rng)) is None:
                break
            phases[phase] += 1
        actual = run_to_the_end(run, f"seed={seed}", config=config)
        if differences := [name for name in expected if actual[name] != expected[name]]:
            sys.exit(f"{run} differs from the run left alone in: {', '.join(differences)}")
        print(f"Run {seed + 1} is identical after {phases.total() - before} kills.", flush=True)
        if phases.total() >= options.kills:
            break
    for phase, count in phases.most_common():
        print(f"{phase:<12}{count:>4}")


if __name__ == "__main__":
    main()
