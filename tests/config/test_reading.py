import json
import random
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from onward import UsageError
from onward.config.document import MAX_BYTES, dump_yaml, parse_yaml
from onward.config.loader import read_config, read_stored_config
from tests.support import CONFIG


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name)


def load(content=CONFIG, *overrides, name="config.yaml"):
    draft = read_config(write(name, content))
    draft.override(overrides)
    return draft.check().resolved()


def refusal(content=CONFIG, *overrides, name="config.yaml"):
    with pytest.raises(UsageError) as caught:
        load(content, *overrides, name=name)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("suffix", ["yaml", "json"])
def test_it_reads_the_same_however_it_was_saved(encoding, newline, suffix):
    plain = CONFIG.replace("width: 8", "width: 8, label: café")
    text = plain if suffix == "yaml" else json.dumps(YAML().load(plain), indent="\t", ensure_ascii=False)
    assert load(text.replace("\n", newline).encode(encoding), name=f"saved.{suffix}") == load(plain)


def test_a_config_that_is_not_unicode_gets_a_notice(capsys):
    text = CONFIG.replace("width: 8", "width: 8, label: café")
    load(text.encode("utf-16"))
    assert not capsys.readouterr().err
    load(text.encode("cp1252"))
    assert "is read as Windows-1252" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("written", "value"),
    [("1e-3", 0.001), ("1E3", 1000.0), ("no", "no"), ("2026-01-31", "2026-01-31"), ("[1, a]", [1, "a"])],
)
def test_values_mean_the_same_in_a_file_and_in_an_override(written, value):
    in_file = load(CONFIG.replace("width: 8", f"width: {written}"))["model"]["width"]
    overridden = load(CONFIG, f"model.width={written}")["model"]["width"]
    assert in_file == overridden == value and type(in_file) is type(overridden) is type(value)


def test_the_resolved_config_reads_back_the_same_from_another_folder():
    rng = random.Random(0)
    choices = {
        "seed": ["3", "1e3"],
        "duration": ["1.5 epochs", "700"],
        "model.note": ["'1e-3'", "'null'", "'a: b # c'", "{deep: [1, {er: 2.0}]}", "'é\\n'"],
        "optimizer": ["sgd", "{use: 'optax:adam', learning_rate: 1e-5}", "{b1: 0.5}"],
        "checkpoint.best": ["val/accuracy", "{metric: x, mode: min}"],
        "early_stopping": ["val/loss", "null"],
        "eval.sets.val": ["{every: 3}", "{max_batches: 2}"],
        "callbacks": ["[a.py:f]", "[{use: 'b:g', every: 2 epochs, n: 1}]"],
        "time_limit": ["90 min", "1 h"],
    }
    for _ in range(30):
        overrides = [f"{key}={rng.choice(choices[key])}" for key in rng.sample(list(choices), 4)]
        resolved = load(CONFIG, *overrides)
        assert load(dump_yaml(resolved), name="runs/first/config.yaml") == resolved, overrides


def test_a_family_merges_left_to_right_and_each_path_stays_with_its_file(tmp_path):
    write("bases/base.yaml", CONFIG)
    write("bases/wide.yaml", "extends: base.yaml\nmodel: {width: 99}\nseed: 1")
    write("bases/slow.yaml", "extends: base.yaml\noptimizer: {lr: 1e-5}\nseed: 2")
    child = "extends: [../bases/wide.yaml, ../bases/slow.yaml]\ndata: {eval: {val: null, test: test.npz}}"
    config = load(child, "data.train=here.npz", name="jobs/child.yaml")
    assert config["model"] == {"use": f"{tmp_path}/bases/model.py:Net", "width": 99}
    assert (config["seed"], config["optimizer"]["name"], config["optimizer"]["lr"]) == (2, "adamw", 1e-5)
    assert config["data"]["eval"] == {"test": {"path": f"{tmp_path}/jobs/test.npz"}}
    assert config["data"]["train"] == {"path": f"{tmp_path}/here.npz"}


def test_arguments_leave_with_their_code(tmp_path):
    assert load(CONFIG, "model=other.py:Big")["model"] == {"use": f"{tmp_path}/other.py:Big"}
    assert load(CONFIG, "model=model.py:Net")["model"]["width"] == 8
    coded = CONFIG.replace("train.npz", "{use: data.py:load, split: a}")
    assert load(coded, "data.train=b.npz")["data"]["train"] == {"path": f"{tmp_path}/b.npz"}
    assert load(CONFIG, "data.train=data.py:load")["data"]["train"] == {"use": f"{tmp_path}/data.py:load"}
    assert load(CONFIG, "data.train.use=data.py:load")["data"]["train"]["use"] == f"{tmp_path}/data.py:load"


def test_an_argument_that_names_a_file_beside_the_config_becomes_its_path(tmp_path):
    write("job/vocab.txt", "")
    text = CONFIG.replace("width: 8", "vocab: vocab.txt, tag: v1.2")
    model = load(text, name="job/config.yaml")["model"]
    assert (model["vocab"], model["tag"]) == (f"{tmp_path}/job/vocab.txt", "v1.2")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("duration", "duraton", "line 1: duraton: unknown key. Did you mean 'duration'?"),
        ("duration: 4 epochs", "epochs: 4", "line 1: epochs: unknown key. Write `duration: 4 epochs`."),
        ("4 epochs", "4 epocs", "line 1: duration: '4 epocs' has an unknown unit. Did you mean epochs?"),
        ("batch_size", "batchsize", "line 7: data.batchsize: unknown key. Did you mean 'batch_size'?"),
        ("  batch_size", "batch_size", "line 7: batch_size: unknown key. Did you mean 'data.batch_size'?"),
        ("keep: 3", "kep: 3", "line 9: checkpoint.kep: unknown key. Did you mean 'keep'?"),
        ("keep: 3", "best: {metrik: a}", "checkpoint.best.metrik: unknown key. Did you mean 'metric'?"),
        ("{use:", "{uses:", "line 2: model.uses: unknown key. Did you mean 'use'?"),
        ("size: 8", "size: '8'", "line 7: data.batch_size: expected a whole number, but got the text '8'."),
        ("size: 8", "size: true", "data.batch_size: expected a whole number, but got True."),
        ("size: 8", "size: 0", "data.batch_size: expected greater than or equal to 1, but got 0."),
        ("loss: model.py:loss\n", "", "config.yaml: loss: required, but not given."),
        ("  batch_size: 8", "  batch_size: 8\n  batch_size: 9", "line 8: data.batch_size: given twice"),
        ("{val: val.npz}", "val.npz", "line 6: data.eval: expected datasets by name"),
        ("  train", "\ttrain", "line 5: not valid YAML"),
        ("duration: ", "duration:\xa0", "Line 1 has a no-break space"),
        ("checkpoint", "log.every: 3\ncheckpoint", "Nest the keys instead: log: {every: ...}"),
        ("4 epochs", "!!python/object/apply:os.getpid []", "YAML tags aren't supported"),
        ("checkpoint", "eval: 1 epoch\ncheckpoint", "line 9: eval: expected a mapping with keys such as"),
        (
            "checkpoint",
            "eval: {sets: {vall: {}}}\ncheckpoint",
            "eval.sets.vall: there is no evaluation dataset with this name",
        ),
        ("checkpoint", "extends: gone.yaml\ncheckpoint", "gone.yaml doesn't exist"),
        ("checkpoint", "extends: config.yaml\ncheckpoint", "cycle: config.yaml -> config.yaml"),
    ],
)
def test_a_mistake_in_a_file_gets_one_line_with_its_place(old, new, message):
    problem = refusal(CONFIG.replace(old, new))
    assert problem.startswith("config.yaml") and message in problem


def test_a_mistake_in_a_base_names_the_base():
    write("base.yaml", CONFIG.replace("keep: 3", "keep: many"))
    assert refusal("extends: base.yaml").startswith("base.yaml, line 9: checkpoint.keep: expected a whole")


def test_a_key_given_twice_in_json_is_refused():
    assert "line 2: seed: given twice" in refusal('{"seed": 1,\n"seed": 2}', name="config.json")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["checkpont.keep=1"], "command line: checkpont: unknown key. Did you mean 'checkpoint'?"),
        (["seed=x"], "command line: seed: expected a whole number, but got the text 'x'."),
        (["seed=1", "seed=2"], "command line: seed: given twice."),
        (["duration.unit=steps"], "command line: duration.unit: the text '4 epochs' has no key 'unit'."),
        (["callbacks=[a.py:f]", "callbacks.1.every=2"], "isn't a valid index for a list of length 1"),
        (["seed"], "'seed' isn't an override."),
    ],
)
def test_a_mistake_in_an_override_is_explained(overrides, message):
    assert message in refusal(CONFIG, *overrides)


LAUGHS = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20))


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("#" * (MAX_BYTES + 1), "over 256 KiB"),
        ("a: " + "[" * 40 + "]" * 40, "nested more than 32"),
        ("[" * 100_000, "nested more than 32"),
        ("a: &a [*a]", "nested more than 32"),
        (LAUGHS, "more than 20,000 values"),
    ],
    ids=["size", "depth", "endless depth", "itself", "aliases"],
)
def test_a_config_past_a_limit_is_refused(content, message):
    assert message in refusal(content)


def test_random_damage_never_gives_anything_but_a_config_or_a_message():
    rng = random.Random(0)
    for _ in range(400):
        text = list(CONFIG)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text))
            text[at : at + rng.choice([0, 1, 8])] = rng.choice([*"{}[]:,&*!|>'\"#-?\n\t\0 1", "null", "<<"])
        try:
            assert load("".join(text))["data"]["batch_size"] >= 1
        except UsageError as error:
            assert str(error).startswith("config.yaml")


def test_any_text_comes_back_from_what_is_dumped():
    rng = random.Random(0)
    pieces = ["a", " ", "\n", "\n", "\r", "\t", "#", ": ", "- ", "é", "no", "---", "'", "\\"]
    texts = ["".join(rng.choices(pieces, k=rng.randrange(8))) + "\n" for _ in range(500)]
    dumped = dump_yaml({"texts": texts})
    assert parse_yaml(dumped, "dumped").values == {"texts": texts} and "- |\n" in dumped


@pytest.mark.parametrize(
    "text", ["${seed}", "run-${oc.env:USER}", '"${data.dir}/train.npz"', "[1, '${seed}']", "{'${seed}': 1}"]
)
def test_an_interpolation_is_refused_with_its_place(text):
    config = CONFIG.replace(
        "model: {use: model.py:Net, width: 8}", f"model:\n  use: model.py:Net\n  tag: {text}"
    )
    assert "config.yaml, line 4: model.tag" in refusal(config)
    assert "doesn't fill in ${...}" in refusal(config)
    assert "command line: model.tag" in refusal(CONFIG, f"model.tag={text}")


def test_an_interpolation_that_breaks_the_yaml_is_named_too():
    assert "doesn't fill in ${...}" in refusal(CONFIG.replace("width: 8", "width: ${seed}"))


def test_an_escaped_interpolation_and_a_real_file_name_are_text():
    resolved = load(CONFIG, r"model.tag=Dear \${name}")
    assert resolved["model"]["tag"] == "Dear ${name}"
    assert read_stored_config(write("stored.yaml", dump_yaml(resolved))).check().resolved() == resolved
    file = write("${odd}/train.npz", "")
    assert load(CONFIG, "data.train=${odd}/train.npz")["data"]["train"]["path"] == str(file.absolute())
