#!/bin/sh
# Trains the digit reader and the two line readers. Arguments such as --data-dir DIR go to `onward train`.
set -eu
here=$(dirname "$0")
runs=runs/handwriting

onward train "$here/digits_all_writers.yaml" "$here/lines.yaml" "$here/lines_forward.yaml" --out $runs "$@"
onward predict $runs/lines $runs/lines/ink.npz --out $runs/read.npz
python "$here/report.py" $runs
