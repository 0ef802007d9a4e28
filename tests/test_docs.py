"""The manual's samples run, its generated pages are current, and its links lead somewhere."""

import doctest
import importlib
import inspect
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
import typer
from ruamel.yaml import YAML

import onward
from docs.scripts import api_page
from docs.scripts.generate import GENERATED
from docs.scripts.samples import TUTORIAL, samples_of
from onward.cli.app import app
from tests.support import ROOT, fingerprint_of, record_of

PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    *sorted(ROOT.glob("docs/**/*.md")),
    *sorted(ROOT.glob("examples/**/README.md")),
]
# The tutorial's samples run in its notebook.
WITH_SAMPLES = [page for page in PAGES if samples_of(page) and page != TUTORIAL]
WITH_DOCTESTS = sorted(path for path in ROOT.glob("src/**/*.py") if ">>> " in path.read_text())


def links_of(page):
    """The file and the anchor of each link within the repository."""
    links = re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text())
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in links]


def anchors_of(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("page", WITH_SAMPLES, ids=lambda page: page.name)
def test_the_samples_on_a_page_run(page, onward_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    programs = {"onward": onward_cli, "cd": monkeypatch.chdir}
    names = {}
    for sample in samples_of(page):
        if sample.file_name:
            Path(sample.file_name).write_text(sample.code)
        elif sample.language == "python":
            exec(compile(sample.code, page.name, "exec"), names)
        else:
            for line in sample.code.splitlines():
                program, *arguments = shlex.split(line, comments=True)
                programs[program](*arguments)


@pytest.mark.slow
def test_the_tutorial_runs_as_a_notebook_and_what_it_says_is_true(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    notebook = nbformat.read(TUTORIAL.with_suffix(".ipynb"), as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    assert "interrupted (killed)" in printed
    assert re.search(r"runs/killed, resuming from step \d+", printed)
    assert "All 10 arrays are identical." in printed
    assert fingerprint_of(tmp_path / "runs/killed") == fingerprint_of(tmp_path / "runs/digits")
    assert record_of(tmp_path / "runs/killed")["total_steps"] == 1520
    assert float(re.search(r"best +val/accuracy ([\d.]+)", printed)[1]) > 0.97
    assert (tmp_path / "report.html").is_file()
    rows = [line.split(",") for line in (tmp_path / "predictions.csv").read_text().splitlines()[1:]]
    correct = [row for row in rows if Path(row[0]).parent.name == row[1]]
    assert len(rows) == 360
    assert len(correct) >= 345


@pytest.mark.parametrize("path", WITH_DOCTESTS, ids=lambda path: path.name)
def test_the_examples_in_docstrings_run(path):
    module = importlib.import_module(".".join(path.relative_to(ROOT / "src").with_suffix("").parts))
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed


@pytest.mark.parametrize("path", GENERATED)
def test_a_generated_page_is_current(path):
    assert GENERATED[path]() == (ROOT / path).read_text(), "Run `make docs`."


def test_the_api_reference_describes_every_argument():
    functions = api_page.public_objects()
    del functions["RunView"]  # Users never construct one.
    for name, method in inspect.getmembers(onward.Trainer, inspect.isfunction):
        if not name.startswith("_"):
            functions[f"Trainer.{name}"] = method
    sections = re.split(r"(?m)^#+ (.*)\n", (ROOT / "docs/reference/api.md").read_text())
    text_of = dict(zip(sections[1::2], sections[2::2], strict=True))
    for name, function in functions.items():
        assert text_of[name].strip()
        if not name.endswith("Error"):
            arguments = text_of[name].partition("**Keyword arguments:**")[0]
            described = set(re.findall(r"(?m)^- `\**([a-z]\w*)`: ", arguments))
            assert described == {parameter.name for parameter in api_page.parameters_of(function)}, name


@pytest.mark.slow
def test_each_example_in_the_api_reference_runs_by_itself():
    examples = re.findall(r"(?ms)^```pycon\n(.*?)^```", (ROOT / "docs/reference/api.md").read_text())
    assert len(examples) > 30
    runner = doctest.DocTestRunner()
    for example in examples:
        test = doctest.DocTestParser().get_doctest(example, {}, "api.md", None, None)
        assert runner.run(test).failed == 0, example


@pytest.mark.parametrize("command", typer.main.get_command(app).commands)
def test_the_command_reference_has_every_flag_of_the_help(command, onward_cli):
    page = (ROOT / "docs/reference/commands.md").read_text()
    section = page.split(f"## onward {command}\n")[1].split("\n## ")[0]
    flags = re.findall(r"(?m)^  (?:-\w, )?(--[\w-]+)", onward_cli(command, "--help").out)
    assert set(flags) - {"--help"} == set(re.findall(r"(?m)^\| `(--[\w-]+)", section))


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target, anchor in links_of(page):
            assert target.is_file(), (page, target)
            assert not anchor or anchor in anchors_of(target), (page, target, anchor)


def test_every_page_is_in_the_navigation_and_in_the_contents():
    navigation = YAML(typ="safe").load(ROOT / "mkdocs.yml")["nav"]
    listed = re.findall(r'"([\w/-]+\.md)"', json.dumps(navigation))
    assert sorted(ROOT / name for name in listed) == sorted(PAGES)
    contents = ROOT / "docs/README.md"
    linked = {target for target, _ in links_of(contents)}
    assert set(ROOT.glob("docs/*/*.md")) <= linked


@pytest.mark.slow
def test_the_site_is_built_with_search_and_refuses_a_broken_link(tmp_path):
    for name in ("Makefile", "mkdocs.yml", "README.md", "CONTRIBUTING.md", "LICENSE", "docs", "examples"):
        subprocess.run(["cp", "-R", ROOT / name, tmp_path], check=True)
    make = ["make", "site", f"VENV={sys.prefix}", f"--assume-old={sys.prefix}/has-docs"]
    built = subprocess.run(make, cwd=tmp_path, capture_output=True, text=True)
    assert built.returncode == 0, built.stdout + built.stderr

    index = json.loads((tmp_path / "build/site/search.json").read_text())
    titles = {item["title"].lower() for item in index["items"]}
    assert {"gradient accumulation", "gradient checkpointing", "early stopping", "mixed precision"} <= titles

    page = tmp_path / "docs/guides/data.md"
    text = page.read_text()
    for target in ("nowhere.md", "files.md#nowhere"):
        page.write_text(f"{text}\n[A link]({target})\n")
        refused = subprocess.run(make, cwd=tmp_path, capture_output=True, text=True)
        assert refused.returncode != 0
        assert "does not exist" in refused.stderr


def test_the_migration_tables_name_real_settings():
    keys = re.findall(r"(?m)^\| `([\w.]+)` \|", (ROOT / "docs/reference/settings.md").read_text())
    blocks = {key.partition(".")[0] for key in keys if "." in key}
    blocks.remove("model")  # Its other keys are the arguments of the user's own model.
    page = (ROOT / "docs/getting-started/migrating.md").read_text()
    ours = " ".join(re.findall(r"(?m)^\|.*\|(.*)\|$", page))
    named = {name for name in re.findall(r"`(\w+\.[\w.]+)", ours) if name.partition(".")[0] in blocks}
    assert len(named) > 20
    assert not [name for name in named if not any(f"{key}.".startswith(f"{name}.") for key in keys)]
