"""Kills an append, two exclusions, a worker and the driver at random points, and checks each resulting store.

python -m benchmarks.kills [--trials 20]
"""

import sys
import tempfile
from pathlib import Path

import click

from tests.cluster.faults import run_trials


@click.command(help=__doc__)
@click.option("--trials", default=20, show_default=True)
@click.option("--seed", default=0, show_default=True)
def main(trials: int, seed: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        outcomes = run_trials(Path(directory), trials, seed)
    click.echo(f"{sum(outcomes)} of {trials} stores stayed consistent, and ended byte-identical to the reference.")
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
