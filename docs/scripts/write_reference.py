"""Prints `settings.md` from the settings' own declarations. Run `make docs`."""

import json

from pydantic.fields import FieldInfo

from onward.config.schema import LEADING_KEYS, Config
from onward.duration import Span
from onward.optim.settings import Recipe

HEAD = """\
# Settings

Every key of a [config file](config.md). In Python, `seed`, `state`, `context` and the keys from `freeze`
to `cpu_rewrites` are arguments of `Trainer`. `duration` and the keys from `log` to `updates_per_dispatch`
are arguments of `fit`. Those under `optimizer` and `warm_start` go to the functions of those names. Of those
under `data`, `preprocess` goes to `Trainer`, `split` to `split_data`, and the rest to `fit`. A block is a
dict. `data.dir`, `gpu_memory` and `stall_timeout` are the command line's alone.

A length or period is written as `500 steps` or `10 epochs`, and a bare number is steps. Checkpoint
periods also take `seconds`, `minutes`, `hours` and `days`, and `time_limit` takes only those.

<!-- Written by `make docs`. Edit a setting's declaration, not this table. -->

| key | default | meaning |
| --- | --- | --- |"""


def default_of(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default in (None, {}, []):
        return ""
    return f"`{field.default if isinstance(field.default, str | Span) else json.dumps(field.default)}`"


def main() -> None:
    declared = [*Config.walk(), *Recipe.walk("optimizer.")]
    fields = {key: field for key, field in declared if key == "optimizer.use" or not key.endswith(".use")}
    blocks = {key.rpartition(".")[0] for key in fields}
    keys = [key for key in fields if key not in blocks]
    order = [*LEADING_KEYS, *Config.model_fields]
    keys.sort(key=lambda key: order.index(key.partition(".")[0]))
    print(HEAD)
    for key in keys:
        # A key is required only within its block, which may be left out.
        optional = not Config.model_fields[key.partition(".")[0]].is_required()
        default = "" if optional and fields[key].is_required() else default_of(fields[key])
        print(f"| `{key}` | {default} | {fields[key].description} |")


if __name__ == "__main__":
    main()
