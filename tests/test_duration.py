import numpy as np
import pytest

from onward import UsageError
from onward.duration import parse_span


@pytest.mark.parametrize(
    ("written", "steps"),
    [
        (500, 500),
        (np.int64(7), 7),
        (1e5, 100_000),
        ("500", 500),
        ("1 step", 1),
        ("1e4 steps", 10_000),
        ("10_000 Steps", 10_000),
        (" 3epochs ", 90),
        ("0.5 epoch", 15),
        ("0.001 epochs", 1),
    ],
)
def test_spans_count_steps_and_read_back_from_their_text(written, steps):
    span = parse_span(written, "step", "epoch")
    assert span.steps(steps_per_epoch=30) == steps
    assert parse_span(str(span), "step", "epoch") == span


@pytest.mark.parametrize(
    ("written", "seconds"),
    [("30s", 30), ("0.5 seconds", 0.5), ("5 mins", 300), ("2h", 7200), ("1 day", 86400)],
)
def test_times(written, seconds):
    assert parse_span(written, "second").seconds == seconds


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("10 epocs", "Did you mean epochs"),
        ("5 minutes", "is in minutes, which this setting doesn't accept"),
        ("0 steps", "positive whole"),
        (-3, "positive whole"),
        (2.5, "positive whole"),
        ("1e999 epochs", "positive"),
        ("10,000 steps", "a number and a unit"),
        (True, "a number and a unit"),
        (None, "no value"),
    ],
)
def test_mistakes_are_explained(written, message):
    with pytest.raises(UsageError, match=message):
        parse_span(written, "step", "epoch")
