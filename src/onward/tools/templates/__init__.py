"""The starter projects that `onward init` writes. This file imports nothing, so `--help` stays quick.

To add a template, write a module in this package and list its name in `TEMPLATES`. The module has:

- `write_sample(folder)`, which writes a small dataset and returns its path and its target, if it needs one.
- `suits(dataset)`, which tells whether to choose this template for a `Dataset` when the user names none.
- `design(dataset)`, which looks at a `Dataset` and returns the `Recipe` that trains a new model on it, or the
  `FineTuning` of a pretrained one.
"""

# The first template that suits the data is chosen.
TEMPLATES = ("chat", "text", "table", "images", "sequences")
CLASSIFICATION = "classification"
REGRESSION = "regression"
TASKS = (CLASSIFICATION, REGRESSION)
