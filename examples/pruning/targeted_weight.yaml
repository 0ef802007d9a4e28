extends: no_dropout.yaml
targeted_dropout: {by: weight, gamma: 0.75, alpha: 0.66, exclude: head}
