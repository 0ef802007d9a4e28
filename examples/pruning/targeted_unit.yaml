extends: targeted_weight.yaml
targeted_dropout: {by: unit}
