"""Where examples come from, and in what order."""
