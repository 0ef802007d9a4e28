import json

import pytest

from tests.examples import made_up


@pytest.mark.real_compiler
@pytest.mark.slow
def test_the_command_trains_the_family_and_prunes_it(run_example, tmp_path):
    made_up.fashion_mnist(tmp_path / "data/fashion-mnist")
    runs, table = run_example("pruning", "model.width=64", "optimizer.lr=1e-2")
    results = {file.stem: json.loads(file.read_text()) for file in runs.glob("*.json")}
    assert len(results) == 7 == table.count("| `")
    for name, rows in results.items():
        run, by = name.split("-by-")
        assert f"| `{run}` | {by} | {100 * rows[0]['test/accuracy']:.1f} |" in table
        assert rows[0]["val/accuracy"] > 0.9 or run == "targeted_ramped"
    plain, ramped = (results[f"{run}-by-weight"][4] for run in ("no_dropout", "targeted_ramped"))
    assert ramped["fraction"] == 0.9 and ramped["test/loss"] < plain["test/loss"] / 2
