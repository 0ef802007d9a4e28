"""The docs' code samples run, and their links and tables are current."""

import doctest
import importlib
import re
import runpy
import shlex
from pathlib import Path

import pytest

from tests.support import ROOT

PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    *sorted(ROOT.glob("docs/*.md")),
    *ROOT.glob("examples/*/README.md"),
]
SAMPLE = re.compile(r"^```(python|yaml|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)
WITH_DOCTESTS = sorted(path for path in ROOT.glob("src/**/*.py") if ">>> " in path.read_text())


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("page", [p for p in PAGES if SAMPLE.search(p.read_text())], ids=lambda p: p.name)
def test_the_samples_on_a_page_run(page, onward_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, sample in SAMPLE.findall(page.read_text()):
        if file := re.match(r"# (\w+\.\w+)\n", sample):
            Path(file[1]).write_text(sample)
        elif language == "python":
            exec(compile(sample, page.name, "exec"), names)
        else:
            for line in sample.splitlines():
                program, *arguments = shlex.split(line, comments=True)
                if line != "pip install .":  # .ci/run installs it.
                    {"onward": onward_cli, "cd": monkeypatch.chdir}[program](*arguments)


@pytest.mark.parametrize("path", WITH_DOCTESTS, ids=lambda path: path.name)
def test_the_examples_in_docstrings_run(path):
    module = importlib.import_module(".".join(path.relative_to(ROOT / "src").with_suffix("").parts))
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed


def test_the_settings_page_is_current(capsys):
    runpy.run_path(ROOT / "docs/write_settings.py", run_name="__main__")
    assert capsys.readouterr().out == (ROOT / "docs/settings.md").read_text(), "Run `make docs`."


def test_every_link_leads_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.is_file(), (page, file)
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
            headings = [re.sub("[`']", "", title.lower().replace(" ", "-")) for title in titles]
            assert not anchor or anchor in headings, (page, file, anchor)


def test_the_migration_tables_name_real_settings():
    keys = re.findall(r"(?m)^\| `([\w.]+)` \|", (ROOT / "docs/settings.md").read_text())
    blocks = {key.partition(".")[0] for key in keys if "." in key}
    ours = " ".join(re.findall(r"(?m)^\|.*\|(.*)\|$", (ROOT / "docs/migrating.md").read_text()))
    named = {name for name in re.findall(r"`(\w+\.[\w.]+)", ours) if name.partition(".")[0] in blocks}
    assert len(named) > 20
    assert not [name for name in named if not any(f"{key}.".startswith(f"{name}.") for key in keys)]
