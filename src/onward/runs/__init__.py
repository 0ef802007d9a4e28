"""The run folder: its record, checkpoints and logs. Knows no model, and imports no JAX."""
