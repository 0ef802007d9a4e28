"""`onward export`: a training step, a predictor or the weights, for use without Onward."""
