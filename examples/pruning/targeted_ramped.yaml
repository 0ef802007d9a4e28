extends: targeted_weight.yaml
targeted_dropout: {gamma: 0.9, alpha: 0.99, gamma_ramp: 10 epochs, alpha_ramp: 15 epochs}
