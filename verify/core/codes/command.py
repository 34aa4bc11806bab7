"""Check codes that any command can report."""

from samebits._verify.core.checks import CheckCode


class CommandCode(CheckCode):
    """Checks about the run of a command."""

    STOPPED = "command.stopped"
    """The command stopped before it had a report. Only report files contain this check."""
