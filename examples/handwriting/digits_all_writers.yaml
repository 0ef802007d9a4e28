# With the settings chosen, the validation writers join the others, and the test writers judge.
extends: digits.yaml
data:
  train: {part: train+val}
  eval:
    val: null
    test: {use: data.py:digits, part: test}
eval: {every: 20 epochs}
