#!/bin/sh
# Trains the U-Net and its variant with clicks, and segments the videos.
set -eu
here=$(dirname "$0")
runs=runs/segmentation

case "$# ${1-}" in
"2 --data-dir" | "1 --data-dir="*) ;;
*) echo "Usage: $0 --data-dir DIR, where DIR holds the data that $here/README.md lists." >&2 && exit 2 ;;
esac

onward train "$here/nuclei.yaml" "$here/clicks.yaml" --out $runs "$@"
python "$here/video.py" --out $runs/video "$@"
python "$here/report.py" $runs "$@"
