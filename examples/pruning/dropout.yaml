extends: no_dropout.yaml
model: {dropout: 0.25}
