#!/bin/sh
# Pretrains on rotations, and probes that backbone and a random one. Arguments such as --data-dir DIR go to
# `onward train`.
set -eu
here=$(dirname "$0")
runs=runs/self_supervised

onward train "$here/rotation.yaml" --out $runs/rotation "$@"
onward train "$here"/probes*.yaml warm_start=$runs/rotation --out $runs/pretrained "$@"
onward train "$here"/probes*.yaml --out $runs/random "$@"
python "$here/report.py" $runs
