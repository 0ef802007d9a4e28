"""The page as a real Chromium draws it, and the table of many runs."""

import contextlib
import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from onward.tools.report.runs import thinned
from tests.support import blobs, line_trainer, logged, regress

NASTY = "<img src=x onerror=\"document.title='ran'\"> <b>&amp; %{x} <!--<script>"
METRIC = "</script><script>document.title='ran'</script>"

# The page forbids any script but its own, so this one drives it from a frame around it.
DRIVER = """<iframe src="report.html" width="1200" height="3000"></iframe><pre id="seen"></pre><script>
const pause = () => new Promise((done) => setTimeout(done, 1000));
onload = async () => {
  await pause();
  const inner = frames[0], all = (selector) => [...inner.document.querySelectorAll(selector)];
  const plot = (title) => all("figure").find((each) => each.firstChild.textContent == title).lastChild;
  const cells = (row) => [...row.cells].map((cell) => cell.textContent.trim());
  const loss = plot("val/loss");
  const seen = {
    title: inner.document.title,
    captions: all("figcaption").map((each) => each.textContent),
    tables: all("table").map((table) => [...table.rows].map(cells)),
    curves: loss.data.map(({ x, y, mode }) => ({ x, y, mode })),
    lines: loss.querySelectorAll("path.js-line").length,
    elements: all("img, td b b, th b, a[href]").length,
    requests: inner.performance.getEntriesByType("resource").length,
  };
  inner.Plotly.Fx.hover(loss, [{ curveNumber: 0, pointNumber: 0 }]);
  await pause();
  seen.hover = loss.querySelector(".hovertext").textContent;
  all("[data-run]")[0].click();
  all("#log-scale")[0].click();
  await pause();
  seen.after = [loss.querySelectorAll("path.js-line").length, loss.layout.yaxis.type];
  document.getElementById("seen").textContent = JSON.stringify(seen);
};
</script>"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")

    def loss(model, batch):
        return regress(model, batch), {METRIC: batch["y"]}

    for name, batch_size, durations in ((NASTY, 8, [15]), ("more/resumed", 4, [10, 20, 20])):
        for duration in durations:
            options = {"eval": {"val": blobs(8, 1)}, "checkpoint": {"best": "val/loss"}, "log": {"every": 5}}
            line_trainer(loss).fit(
                blobs(), batch_size=batch_size, duration=duration, out=folder / name, verbose=0, **options
            )
    return folder


def seen_in_chromium(folder):
    if not (browser := shutil.which("chromium")) and not os.environ.get("ONWARD_REQUIRE_CHROMIUM"):
        pytest.skip("It needs chromium on the PATH.")
    (folder / "driver.html").write_text(DRIVER)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += (
        " --disable-component-update --disable-sync --allow-file-access-from-files --window-size=1300,3100"
    )
    flags += " --virtual-time-budget=20000 --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    nowhere = "--host-resolver-rules=MAP * ~NOTFOUND"
    command = [
        browser,
        *flags.split(),
        nowhere,
        f"--user-data-dir={folder}/profile",
        (folder / "driver.html").as_uri(),
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=180)
    seen = re.search(r'<pre id="seen">(.+)</pre>', done.stdout)
    assert seen, done.stderr
    return json.loads(html.unescape(seen[1]))


@pytest.mark.slow
def test_the_page_overlays_runs_offline_and_names_stay_text(runs, onward_cli, tmp_path):
    onward_cli("report", runs, "--out", tmp_path / "report.html")
    seen = seen_in_chromium(tmp_path)
    assert (seen["title"], seen["elements"], seen["requests"]) == ("2 runs · Onward", 0, 0)
    assert seen["captions"][:2] == ["train/loss", "val/loss"]
    assert {f"val/{METRIC}", "throughput, in examples per second"} <= set(seen["captions"])
    assert seen["hover"].startswith(f"{NASTY}step 5")
    first, second, restart = seen["curves"]
    for curve, name in ((first, NASTY), (second, "more/resumed")):
        rows = [row for row in logged(runs / name) if "val/loss" in row]
        assert curve["x"] == [row["step"] for row in rows]
        assert curve["y"] == pytest.approx([row["val/loss"] for row in rows], rel=1e-5)
    assert (restart["x"], restart["mode"], seen["lines"], seen["after"]) == ([10], "markers", 2, [1, "log"])
    summary, settings = (
        [dict(zip(rows[0], row, strict=True)) for row in rows[1:]] for rows in seen["tables"]
    )
    assert [(row["run"], row["restarts"]) for row in summary] == [(NASTY, "0"), ("more/resumed", "1")]
    assert (
        summary[0]["lowest val/loss"] == f"{min(first['y']):.4g} at step {first['x'][np.argmin(first['y'])]}"
    )
    assert [row["data.batch_size"] for row in settings] == ["8", "4"] and "seed" not in settings[0]


def test_thinning_keeps_every_spike_the_ends_and_a_nan():
    rng = np.random.default_rng(0)
    for size in rng.integers(5_000, 200_000, 10):
        steps, values = np.arange(size), rng.normal(size=size)
        odd = rng.choice(np.linspace(1, size - 2, 50).astype(int), 5, replace=False)
        values[odd] = [50, -50, 9, np.nan, np.inf]
        kept, kept_values = thinned((steps, values))
        assert len(kept) < 1000 and {0, size - 1, *odd} <= set(kept) and (np.diff(kept) > 0).all()
        np.testing.assert_array_equal(kept_values, values[kept])


@pytest.mark.slow
def test_only_an_earlier_report_is_replaced_and_a_damaged_run_hides_no_other(runs, onward_cli, tmp_path):
    with contextlib.chdir(tmp_path):
        shutil.copytree(runs, "runs")
        assert "with 2 runs" in onward_cli("report", "runs", "runs/more/resumed/").err
        Path("runs/more/resumed/run.json").write_text("{")
        assert (
            "This run is left out of the report.\nWrote report.html, with 1 run."
            in onward_cli("report", "runs").err
        )
        assert "is damaged" in onward_cli("report", "runs/more/resumed", code=1).err
        Path("mine.html").write_text("<p>mine")
        assert "isn't an Onward report" in onward_cli("report", "runs", "--out", "mine.html", code=2).err
        assert "rnus doesn't exist" in onward_cli("report", "rnus", code=2).err

        listed = json.loads(onward_cli("status", "runs", "--json").out)
        assert listed[0] == {"run": f"runs/{NASTY}"} | json.loads(
            onward_cli("status", f"runs/{NASTY}", "--json").out
        )
        head, first, second, problem = onward_cli("status", "runs").out.splitlines()
        assert head.split()[:6] == ["run", "state", "step", "of", "best", "val/loss"]
        assert first.removeprefix(NASTY).split()[:3] == ["finished", "15", "15"]
        assert second.split() == ["more/resumed", "unreadable"] and "is damaged" in problem
