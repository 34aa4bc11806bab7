"""The progress lines for a log or a pipe."""

from unittest import mock

import pytest

from samebits._cli import display


@pytest.mark.parametrize(("seconds", "duration"), [(266.2, "266 s"), (0.42, "0.4 s")])
def test_task_prints_start_and_duration(capsys, seconds, duration):
    with mock.patch.object(display, "time") as clock:
        clock.monotonic.return_value = 0
        with display.LineDisplay().track_task("[4/9] sft", detail="not cached"):
            clock.monotonic.return_value = seconds
    assert capsys.readouterr() == ("", f"[4/9] sft: started (not cached)\n[4/9] sft: done in {duration}\n")


def test_transient_task_prints_only_periodic_progress(capsys):
    with mock.patch.object(display, "time") as clock:
        clock.monotonic.return_value = 0
        with display.LineDisplay().track_task("hash \x1b[2J", transient=True) as report_progress:
            for seconds in (10, 25, 30):
                clock.monotonic.return_value = seconds
                report_progress(seconds, 100)
    assert capsys.readouterr().err == "hash \\x1b[2J: 25%\n"
