"""Experiment trackers. Each implements `base.Tracker`, and a `Relay` keeps it off the training thread."""
