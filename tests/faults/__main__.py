"""Interrupts rebuilds at random times, and asserts that each following run produces the published bytes."""

import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import click

from tests.faults.trials import FaultInjector


@click.command(context_settings={"ignore_unknown_options": True})
@click.option("--recipe", help="A shipped name or a path. By default a tiny release of the GGUF chain.")
@click.option("--kills", default=200, help="So many runs are ended by a signal.")
@click.option("--full-disks", default=20, help="So many run out of disk.")
@click.option("--seed", default=0)
@click.argument("options", nargs=-1)
def main(recipe, kills, full_disks, seed, options):
    """OPTIONS are passed on to `samebits reproduce`."""
    if not os.environ.get("SAMEBITS_OWN_MOUNTS"):
        command = ["unshare", "-Urm", sys.executable, "-m", "tests.faults", *sys.argv[1:]]
        with tempfile.TemporaryDirectory() as disk:
            sys.exit(subprocess.call(command, env=os.environ | {"SAMEBITS_OWN_MOUNTS": disk}))
    injector = FaultInjector(Path(os.environ["SAMEBITS_OWN_MOUNTS"]), recipe, options, random.Random(seed))
    fault_counts = Counter()
    for fault, trial_count in ((injector.send_signal, kills), (injector.fill_disk, full_disks)):
        target_total = fault_counts.total() + trial_count
        while fault_counts.total() < target_total:
            if description := injector.run_trial(fault):
                fault_counts[description] += 1
                print(fault_counts.total(), description, flush=True)
    print(*(f"{count:5} {description}" for description, count in sorted(fault_counts.items())), sep="\n")
    print(f"After each of {fault_counts.total()} faults, the next run ended with the published bytes.")


main()
