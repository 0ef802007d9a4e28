"""A run's copy at a URL, which lets the run outlive its machine."""
