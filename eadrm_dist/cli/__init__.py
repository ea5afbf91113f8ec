"""The `eadrm` command. Its modules import the numerical libraries lazily, so that `--help` does not wait for them."""

import atexit
import gc
import logging

import click

from eadrm_dist.cli import compare, explore, fit, stores
from eadrm_dist.errors import EadrmError, SettingsError
from eadrm_dist.version import __version__

# Imports create a million long-lived objects. At the default threshold, scanning them takes a third of a small job.
GC_THRESHOLD = 50_000


class ErrorReportingGroup(click.Group):
    """A command group that reports an `EadrmError` as one message, without a traceback."""

    def invoke(self, context: click.Context) -> object:
        try:
            return super().invoke(context)
        except SettingsError as error:
            raise click.UsageError(str(error)) from error
        except EadrmError as error:
            raise click.ClickException(str(error)) from error


@click.group(
    cls=ErrorReportingGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120}
)
@click.version_option(__version__, prog_name="eadrm")
def main() -> None:
    """Fit dose-response curves for whole screens."""
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)
    logger = logging.getLogger("eadrm_dist")
    logger.handlers = [logging.StreamHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)


for command in (
    stores.simulate,
    stores.import_,
    fit.fit,
    stores.status,
    stores.exclude,
    stores.export,
    explore.view,
    explore.plot,
    explore.report,
    compare.combine,
    compare.compare,
    compare.associate,
):
    main.add_command(command)
