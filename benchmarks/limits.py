"""How often each kind of 95% limit holds the truth: python -m benchmarks.limits [--compounds N]"""

import click

from tests.interval_simulation import SimulationDesign, measure_interval_coverage, simulate_paired_screen

DESIGNS = {
    "8 doses": SimulationDesign(replicates=1),
    "8 doses twice, SD 0.1": SimulationDesign(noise=0.1),
    "12 doses thrice, SD 0.03": SimulationDesign(12, 3, 0.03),
    "8 doses twice, asymmetric": SimulationDesign(max_asymmetry=3),
    "Counts, once": SimulationDesign(replicates=1, trials=20),
    "Counts, thrice": SimulationDesign(replicates=3, trials=20),
    "Overdispersed counts, once": SimulationDesign(replicates=1, trials=50, correlation=0.04),
    "Overdispersed counts, thrice": SimulationDesign(replicates=3, trials=20, correlation=0.1),
}
FIT_SETTINGS = {"default": {}, "ll4": {"models": ["ll4"]}, "best": {"estimate": "best"}}


@click.command(help=__doc__)
@click.option(
    "--compounds", "compound_count", default=1_000, show_default=True, help="For each design; each has two curves."
)
@click.option("--fit", "fit_names", type=click.Choice(list(FIT_SETTINGS)), multiple=True, default=list(FIT_SETTINGS))
def main(compound_count: int, fit_names: list[str]) -> None:
    for fit_name in fit_names:
        click.echo(f"\n| {fit_name} | EC10 | EC50 | EC90 | IC | Band | BMD | Ratio |\n{'|---' * 8}|")
        for name, design in DESIGNS.items():
            coverage = measure_interval_coverage(
                simulate_paired_screen(compound_count, design, seed=1), **FIT_SETTINGS[fit_name]
            )
            click.echo(f"| {name} | {' | '.join(f'{percentage:.1f}' for percentage in coverage.values())} |")


if __name__ == "__main__":
    main()
