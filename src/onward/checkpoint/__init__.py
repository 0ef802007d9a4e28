"""Saves and restores a trainer's state. It knows nothing about runs."""
