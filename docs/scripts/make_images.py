"""Makes the manual's images from real runs of the tutorial's job. It needs tmux and Chromium.

Run it with `make docs-images`.
"""

import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import matplotlib.pyplot as plt
from PIL import Image
from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

from docs.scripts.samples import ROOT, TUTORIAL, samples_of

IMAGES = ROOT / "docs/images"
TRAIN = ["onward", "train", "digits.yaml"]
KILL_AFTER_STEPS = [300, 700, 1100]
TERMINAL_COLUMNS = 120
TERMINAL_PAGE = """\
<meta charset="utf-8">
<body style="margin: 0; background: {background}; color: {foreground}">
<pre style="margin: 16px; font: 14px/20px 'DejaVu Sans Mono', monospace">{code}</pre>
"""


def write_tutorial_project() -> None:
    for sample in samples_of(TUTORIAL):
        if sample.file_name:
            Path(sample.file_name).write_text(sample.code)
    subprocess.run([sys.executable, "prepare.py"], check=True)


def screenshot(page: Path, name: str, width: int, height: int) -> None:
    """Saves a local page, as Chromium draws it, under `name` in the manual's images."""
    command = [
        "chromium",
        "--headless",
        "--disable-gpu",
        "--disable-background-networking",
        "--disable-component-update",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--hide-scrollbars",
        "--virtual-time-budget=10000",
        "--force-device-scale-factor=1.5",
        f"--user-data-dir={Path.cwd() / 'chromium'}",
        f"--window-size={width},{height}",
        "--screenshot=screenshot.png",
        page.absolute().as_uri(),
    ]
    if os.geteuid() == 0:
        command.append("--no-sandbox")  # Chromium refuses to start as root without this.
    subprocess.run(command, check=True, capture_output=True)
    with Image.open("screenshot.png") as image:
        # A palette makes the file several times smaller.
        image.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(IMAGES / name, optimize=True)


def tmux(*arguments: str) -> subprocess.CompletedProcess[str]:
    """Runs a command on a tmux server of this script's own."""
    return subprocess.run(["tmux", "-u", "-S", "tmux.socket", *arguments], capture_output=True, text=True)


def draw_terminal() -> None:
    """Trains `runs/digits` in a real terminal, and saves its screen from the middle of the run."""
    tmux("new-session", "-d", "-x", str(TERMINAL_COLUMNS), "-y", "40", *TRAIN).check_returncode()
    screen = ""
    while "epoch 20.00" not in screen or "left" not in screen:
        time.sleep(0.3)
        capture = tmux("capture-pane", "-p", "-e")
        capture.check_returncode()
        screen = capture.stdout.rstrip()
    while tmux("has-session").returncode == 0:
        time.sleep(0.3)

    text = Text.from_ansi(f"$ {' '.join(TRAIN)}\n{screen}")
    console = Console(file=io.StringIO(), record=True, width=TERMINAL_COLUMNS)
    console.print(text)
    page = Path("terminal.html")
    page.write_text(console.export_html(theme=MONOKAI, inline_styles=True, code_format=TERMINAL_PAGE))
    screenshot(page, "terminal.png", width=1050, height=20 * len(text.plain.splitlines()) + 32)


def logged(run: str, metric: str) -> dict[int, float]:
    """Returns a metric's values by step. The run may be in the middle of writing its last line."""
    log = Path("runs", run, "metrics.jsonl")
    complete_lines = log.read_text().split("\n")[:-1] if log.exists() else []
    rows = [json.loads(line) for line in complete_lines]
    return {row["step"]: row[metric] for row in rows if metric in row}


def kill_after(step: int) -> int:
    """Trains `runs/killed` until it has logged `step`, and kills it. Returns the last step that it logged."""
    with subprocess.Popen([*TRAIN, "--out", "runs/killed", "--quiet"]) as process:
        while max(logged("killed", "train/loss"), default=0) < step:
            if process.poll() is not None:
                raise RuntimeError(f"The run ended before step {step}.")
            time.sleep(0.05)
        process.kill()
    return max(logged("killed", "train/loss"))


def draw_resume() -> None:
    """Kills a run several times, and draws its losses on top of those of `runs/digits`."""
    kills = [kill_after(step) for step in KILL_AFTER_STEPS]
    subprocess.run([*TRAIN, "--out", "runs/killed", "--quiet"], check=True)
    uninterrupted = logged("digits", "train/loss")
    killed = logged("killed", "train/loss")
    if killed != uninterrupted:
        raise RuntimeError("The killed run logged other losses than the uninterrupted run.")

    figure, axes = plt.subplots(figsize=(8, 3.2), layout="constrained")
    axes.plot(
        uninterrupted.keys(), uninterrupted.values(), color="#a8cdf0", linewidth=7, label="Uninterrupted"
    )
    label = f"Killed and resumed {len(kills)} times"
    axes.plot(killed.keys(), killed.values(), ".-", color="#14213d", linewidth=1, label=label)
    for step in kills:
        axes.axvline(step, color="#c1272d", linestyle="--", linewidth=1)
        axes.text(step, 1.02, "SIGKILL", color="#c1272d", ha="center", transform=axes.get_xaxis_transform())
    axes.set(xlabel="Step", ylabel="Training loss", yscale="log")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", framealpha=1)
    figure.savefig(IMAGES / "resume.png", dpi=150)


def draw_report() -> None:
    """Adds the tutorial's other two runs, and saves the top of their report."""
    subprocess.run([*TRAIN, "optimizer.lr=1e-4", "--out", "runs/slow", "--quiet"], check=True)
    subprocess.run([*TRAIN, "model.width=8", "--out", "runs/narrow", "--quiet"], check=True)
    subprocess.run(["onward", "report", "runs", "--out", "report.html"], check=True)
    screenshot(Path("report.html"), "report.png", width=1100, height=836)


def main() -> None:
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_tutorial_project()
        draw_terminal()
        draw_resume()
        draw_report()


if __name__ == "__main__":
    main()
