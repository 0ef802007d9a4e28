"""Running on many processes and machines, through JAX and the schedulers that exist."""
