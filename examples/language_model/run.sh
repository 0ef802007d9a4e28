#!/bin/sh
# Trains the GPT, and draws its losses. Arguments such as --data-dir DIR go to `onward train`.
set -eu
here=$(dirname "$0")

onward train "$here/config.yaml" --out runs/language_model "$@"
python "$here/report.py" runs/language_model
