#!/bin/sh
# Trains the five networks, and prunes each. Arguments such as --data-dir DIR go to `onward train`.
set -eu
here=$(dirname "$0")

onward train "$here"/*.yaml --out runs/pruning "$@"

prune() {
    onward prune "runs/pruning/$1" --by "$2" --exclude head --fractions 0,0.5,0.75,0.8,0.9,0.95 --json \
        >"runs/pruning/$1-by-$2.json"
}
for run in no_dropout dropout targeted_weight targeted_ramped; do prune $run weight; done
for run in no_dropout dropout targeted_unit; do prune $run unit; done

python "$here/report.py" runs/pruning
