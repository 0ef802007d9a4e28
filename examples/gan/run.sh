#!/bin/sh
# Trains the GAN and the classifier that judges it. Arguments such as --data-dir DIR go to `onward train`.
set -eu
here=$(dirname "$0")

onward train "$here/gan.yaml" "$here/judge.yaml" --out runs/gan "$@"
python "$here/report.py" runs/gan "$@"
