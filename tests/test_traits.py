"""A setting's declaration says whether it affects the weights, and whether it may differ between machines."""

import pytest

from onward.config.schema import Config
from onward.runs.changes import shared_by_all_processes
from onward.settings import Trait
from onward.train.settings import RunSettings

HARMLESS = (
    "callbacks checkpoint compiler_options cpu_rewrites deterministic eval log nonfinite nonfinite_limit"
)
HARMLESS += " generate predict sharding time_limit updates_per_dispatch"


def test_the_settings_that_a_resume_may_change_are_those_in_the_manual():
    assert {key for key in Config.model_fields if Config.has_trait(key, Trait.HARMLESS)} == set(
        HARMLESS.split()
    )
    assert Config.has_trait("checkpoint.best.metric", Trait.HARMLESS)
    assert not Config.has_trait("logits", Trait.HARMLESS)


@pytest.mark.parametrize("declared", [Config, RunSettings])
def test_a_slash_does_not_excuse_a_setting_from_the_check_between_processes(declared):
    compared = {
        "freeze": ["encoder/*"],
        "early_stopping.metric": "val/loss",
        "checkpoint.best.metric": "val/accuracy",
        "optimizer.no_decay": ["head/kernel"],
        "model.name": "owner/model",
        "data.train.target": "price/unit",
        "data.train.(checksum)": "0a",
    }
    places = {
        "checkpoint.mirror": "mirrors/first",
        "log.mlflow.uri": "sqlite:///mlflow.db",
        "data.train.path": "/mnt/data/train.csv",
        "data.eval.val.path": "s3://bucket/val.csv",
        "data.train.files": ["/mnt/a.txt", "/mnt/b.txt"],
        "warm_start.source": "/mnt/weights",
    }
    assert shared_by_all_processes(compared | places, declared) == compared
