"""TensorBoard and the experiment trackers. A `Relay` keeps each tracker off the training thread."""
