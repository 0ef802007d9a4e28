import importlib.util

# `make test` installs neither library.
if not all(map(importlib.util.find_spec, ["torch", "transformers"])):
    collect_ignore_glob = ["test_*.py"]
