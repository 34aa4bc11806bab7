"""Fault injection into rebuilds, with signals and full disks: `nox -s faults`."""
