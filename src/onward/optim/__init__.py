"""Optimizers, schedules and sparsity."""
