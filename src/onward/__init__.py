"""Onward: a trainer for JAX whose runs can be killed at any moment and resumed bit for bit."""

import sys as _sys
from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from onward.errors import CheckpointError, NonFiniteError, OnwardError, UsageError
from onward.version import __version__

if _sys.platform == "win32":
    raise ImportError(
        "Onward needs the file locks and signals of Linux or macOS. On Windows, install it inside WSL, "
        "which is also the only way for JAX to use a GPU there."
    )

if TYPE_CHECKING:
    from onward import losses
    from onward.adapters.linen import linen
    from onward.config.load_run import load_run
    from onward.data.fetch import fetch_data
    from onward.data.load import load_data
    from onward.data.loader import data_spec
    from onward.data.mix import mix_data
    from onward.data.readers.numpy_files import save_data
    from onward.data.split import split_data
    from onward.metrics import collect, mean, statistic
    from onward.optim.optimizers import optimizer
    from onward.runs.weights import load_weights
    from onward.train.callbacks import Callback, RunView
    from onward.train.plan import EvalSet
    from onward.trainer import Trainer
    from onward.utils.images import images

__all__ = [
    "Callback",
    "CheckpointError",
    "EvalSet",
    "NonFiniteError",
    "OnwardError",
    "RunView",
    "Trainer",
    "UsageError",
    "__version__",
    "collect",
    "data_spec",
    "fetch_data",
    "images",
    "linen",
    "load_data",
    "load_run",
    "load_weights",
    "losses",
    "mean",
    "mix_data",
    "optimizer",
    "save_data",
    "split_data",
    "statistic",
]

# Imported on first use, so that `onward --help` and `onward status` never wait for JAX.
_HOMES = {
    "Callback": "onward.train.callbacks",
    "EvalSet": "onward.train.plan",
    "RunView": "onward.train.callbacks",
    "Trainer": "onward.trainer",
    "collect": "onward.metrics",
    "data_spec": "onward.data.loader",
    "fetch_data": "onward.data.fetch",
    "load_data": "onward.data.load",
    "mix_data": "onward.data.mix",
    "save_data": "onward.data.readers.numpy_files",
    "split_data": "onward.data.split",
    "images": "onward.utils.images",
    "linen": "onward.adapters.linen",
    "statistic": "onward.metrics",
    "load_run": "onward.config.load_run",
    "load_weights": "onward.runs.weights",
    "mean": "onward.metrics",
    "optimizer": "onward.optim.optimizers",
}


def __getattr__(name: str) -> object:
    if name == "losses":
        return _import_module("onward.losses")
    if name not in _HOMES:
        raise AttributeError(f"module 'onward' has no attribute {name!r}")
    globals()[name] = getattr(_import_module(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
