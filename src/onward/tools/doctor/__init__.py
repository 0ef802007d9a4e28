"""Checks a machine: its versions, its devices, and whether a killed run comes back with the same bits."""
