"""From a config file to the same objects, and the same `fit`, as in Python."""
