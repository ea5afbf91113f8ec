"""`fit_store` and `fit_table`: lock a store, start a cluster, run the fit and print its summary."""

import os
import time
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Unpack

import xarray as xr
from dask.system import CPU_COUNT
lazy from distributed import Client

from eadrm_dist import api, tables
from eadrm_dist.cluster.options import POSITIVE_COUNT_OPTION, ClusterKeywords, ClusterOptions
from eadrm_dist.cluster.precompilation import precompile_kernels
from eadrm_dist.cluster.progress import ProgressReporter
from eadrm_dist.core.schema import resolve_settings
from eadrm_dist.core.screen import Screen
from eadrm_dist.core.temporary_directories import create_temporary_directory
from eadrm_dist.errors import SettingsError
from eadrm_dist.fitting import methods
from eadrm_dist.inference.summary import Summary
from eadrm_dist.option_types import parse_option
from eadrm_dist.pipeline.blocks import estimate_relative_cost
from eadrm_dist.pipeline.stages import TaskRunner
from eadrm_dist.settings import SettingKeywords, Settings
from eadrm_dist.simd.compilation import observe_compilation
from eadrm_dist.store import StoreLocation
from eadrm_dist.store.stored_priors import get_priors_or_empty
from eadrm_dist.tables.formats import FilePath
lazy from eadrm_dist.cluster.driver import execute_fit_plan, open_runner
lazy from eadrm_dist.store import open_fit
lazy from eadrm_dist.store.fit_plan import FitPlan, inherit_prior, inherit_settings
lazy from eadrm_dist.store.lock import lock_store
lazy from eadrm_dist.store.snapshot import Snapshot
lazy from eadrm_dist.store.status import read_marker_summary
lazy from eadrm_dist.store.storage import Storage
lazy from eadrm_dist.store.stored_fit import StoredFit

MAX_IN_MEMORY_TABLE_BYTES = 2**25  # smaller tables are fitted in less time than a store and a cluster take to set up
HISTORY_GENERATIONS_PER_COST_UNIT = 100  # a fitness history of this length takes as much memory as all other results

# Decorators evaluate annotations, but not an alias: so a fit in memory does not import distributed.
type OptionalClient = Client | None


class FitKeywords(SettingKeywords, ClusterKeywords):
    """The keyword arguments of `fit_store` and `fit_table`: the fit's settings and the cluster's options."""


@Settings.document_keywords
@ClusterOptions.document_keywords
def fit_store(
    location: StoreLocation,
    client: OptionalClient = None,
    *,
    prior: xr.Dataset | StoreLocation | None = None,
    name: str | None = None,
    overwrite: bool = False,
    force_unlock: bool = False,
    block_size: int | None = None,
    progress: bool = True,
    **options: Unpack[FitKeywords],
) -> xr.Dataset:
    """Fit the screen in a Zarr store and write the results beside it, or resume such a fit.

    Parameters
    ----------
    location : path, URL or zarr store
        The store. Every worker must be able to reach it at this location.
    client : distributed.Client, optional
        The cluster to run on. With neither this nor `workers`, `scheduler` or `cluster`, the fit runs on Dask's
        current client, or else on all cores of this machine.
    prior : xarray.Dataset, path or URL, optional
        A fitted screen or store whose prior is used instead of one estimated from this screen.
    name : str, optional
        Write the results to a Zarr group of this name, so that the store can hold several fits.
    overwrite : bool
        Replace results that were fitted with other settings.
    force_unlock : bool
        Take over the store's lock, even if its holder appears to be running.
    block_size : int, optional
        The maximum number of curves in one task.
    progress : bool
        Show the progress and a summary on standard error.

    Returns
    -------
    xarray.Dataset
        The screen with its results, opened lazily.

    Examples
    --------
    >>> fitted = ed.fit_store("screen.zarr", name="simple", models=["ll4"], progress=False)
    >>> set(fitted.model.values.tolist())
    {'ll4'}
    """
    request = _build_request(options, progress, client, name, overwrite, force_unlock, block_size, prior)
    request.fit_store(location)
    return open_fit(location, name)


@Settings.document_keywords
@ClusterOptions.document_keywords
def fit_table(
    source: FilePath | Sequence[FilePath],
    store: FilePath | None = None,
    client: OptionalClient = None,
    *,
    reading: Mapping[str, Any] | None = None,
    prior: xr.Dataset | StoreLocation | None = None,
    name: str | None = None,
    overwrite: bool = False,
    force_unlock: bool = False,
    block_size: int | None = None,
    progress: bool = True,
    **options: Unpack[FitKeywords],
) -> xr.Dataset:
    """Read table files and fit them, as `eadrm fit TABLE` does. The files may be larger than memory.

    Parameters
    ----------
    source : path or list of paths
        The CSV, TSV, Parquet or Excel files of one screen.
    store : path or URL, optional
        Keep the screen and its results in this store. If it already holds the same tables, their fit resumes.
    reading : dict, optional
        Options of `read_table`, such as ``{"dose": "Conc"}``.
    overwrite : bool
        Replace results that were fitted with other settings, or other tables in a store that holds nothing else.
    client, prior, name, force_unlock, block_size, progress
        As for `fit_store`.

    Returns
    -------
    xarray.Dataset
        The screen with its results: opened lazily from `store`, or in memory without one.

    Examples
    --------
    >>> fitted = ed.fit_table("plates.csv", "plates.zarr", reading={"negative": "DMSO"}, progress=False)
    >>> fitted.eadrm.summary().hits
    24
    """
    request = _build_request(options, progress, client, name, overwrite, force_unlock, block_size, prior)
    sources = [source] if isinstance(source, str | os.PathLike) else source
    with request.fit_tables(sources, reading or {}, store) as fitted:
        return fitted if store else fitted.load()


def _build_request(
    keywords: Mapping[str, object],
    progress: bool,
    client: OptionalClient,
    name: str | None,
    overwrite: bool,
    force_unlock: bool,
    block_size: int | None,
    prior: xr.Dataset | StoreLocation | None,
) -> FitRequest:
    """Validate the arguments that `fit_store` and `fit_table` share. `keywords` holds settings and cluster options."""
    setting_keywords = dict(keywords)
    cluster_keywords = {field.name: setting_keywords.pop(field.name, None) for field in fields(ClusterOptions)}
    return FitRequest(
        Settings.from_keywords(setting_keywords),
        ClusterOptions.from_keywords(cluster_keywords),
        ProgressReporter(progress),
        client,
        name,
        overwrite,
        force_unlock,
        block_size,
        prior,
        provided_settings=keywords,
    )


@dataclass(frozen=True)
class FitRequest:
    """The validated arguments of a fit, from Python or the command line. `fit_store` documents the fields."""

    settings: Settings
    cluster_options: ClusterOptions
    reporter: ProgressReporter
    client: OptionalClient = None
    name: str | None = None
    overwrite: bool = False
    force_unlock: bool = False
    block_size: int | None = None
    prior: xr.Dataset | StoreLocation | None = None
    check_curve_count: Callable[[int], None] = lambda curve_count: None  # may raise, before any curve is fitted
    provided_settings: Collection[str] = ()  # the names that the user gave; a refit keeps all other stored settings

    def __post_init__(self) -> None:
        if self.block_size is not None:
            object.__setattr__(self, "block_size", parse_option("block_size", POSITIVE_COUNT_OPTION, self.block_size))
        if self.client is not None and (self.cluster_options.selects_cluster or not isinstance(self.client, Client)):
            raise SettingsError("Give either a distributed.Client as client, or workers, scheduler or cluster.")

    def fit_store(self, location: StoreLocation) -> None:
        """Fit the store at `location`. The cluster starts only after the store and the settings are validated."""
        start_time = time.perf_counter()
        storage = Storage.from_location(location)
        with lock_store(storage, force=self.force_unlock) as lock:
            fit = StoredFit(Snapshot.open_for_writing(storage), self.name)
            settings = self.settings
            prior = self.prior
            if not self.overwrite:
                settings = inherit_settings(fit, settings, self.provided_settings)
                prior = inherit_prior(fit) if prior is None else prior
            settings, provided_priors = api.resolve_prior(settings, prior)
            plan = FitPlan.from_fit(fit, settings, overwrite=self.overwrite, max_curves_per_block=self.block_size)
            self.check_curve_count(plan.screen.curve_count)
            with self._manage_compilation(plan.settings), self.open_runner(len(plan.blocks)) as runner:
                fitted_curve_count, priors = execute_fit_plan(plan, lock, runner, self.reporter, provided_priors)
            summary = read_marker_summary(plan.markers).with_priors(priors)
        self.reporter.report_summary(summary, fitted_curve_count, time.perf_counter() - start_time)

    def open_runner(self, block_count: int) -> AbstractContextManager[TaskRunner]:
        """Start or connect to the cluster that is to fit `block_count` blocks."""
        return open_runner(self.cluster_options, self.client, block_count, self.reporter)

    @contextmanager
    def fit_tables(
        self, sources: Sequence[FilePath], table_options: Mapping[str, Any], store: FilePath | None
    ) -> Generator[xr.Dataset]:
        """Read and fit `sources`, and yield the fitted screen.

        Without `store`, a large screen is backed by a temporary store, which is deleted when the context exits.
        """
        methods.validate_fit_settings(self.settings)  # rejects an unknown model before a store is created
        if not store and self.cluster_options.kind != "local":
            raise SettingsError(
                f"With --{self.cluster_options.kind}, a table needs a --store that the workers can reach."
            )
        if not store and self.cluster_options.is_default and not self.client and self._is_small_job(sources):
            yield self._fit_in_memory(tables.read_table(sources, **table_options))
            return
        with create_temporary_directory() as temporary_directory:
            store = store or temporary_directory / "screen.zarr"
            tables.persist_tables(sources, store, table_options, self.name, self.overwrite)
            self.fit_store(store)
            yield open_fit(store, self.name)

    @contextmanager
    def _manage_compilation(self, settings: Settings) -> Generator[None]:
        """Report any compilation of kernels in this process, and spread it over the cores."""
        with (
            observe_compilation(self.reporter.report_compilation),
            precompile_kernels(settings, self.cluster_options.workers or CPU_COUNT),
        ):
            yield

    def _is_small_job(self, sources: Sequence[FilePath]) -> bool:
        """Return whether the size of `sources`, weighted by the cost of the settings, allows a fit in memory."""
        byte_count = 0
        for source in sources:
            with suppress(OSError):  # the reader reports a missing or unreadable file
                byte_count += Path(source).expanduser().stat().st_size
        cost = estimate_relative_cost(self.settings) + self.settings.history / HISTORY_GENERATIONS_PER_COST_UNIT
        return byte_count * cost <= MAX_IN_MEMORY_TABLE_BYTES

    def _fit_in_memory(self, screen: xr.Dataset) -> xr.Dataset:
        start_time = time.perf_counter()
        with self._manage_compilation(resolve_settings(screen, self.settings)):
            fitted = api.fit(screen, prior=self.prior, **vars(self.settings))
        results = {str(name): variable.to_numpy() for name, variable in fitted.items()}
        summary = Summary.from_results(results).with_priors(get_priors_or_empty(fitted))
        curve_count = Screen.from_dataset(screen).curve_count
        self.reporter.report_summary(summary, curve_count, time.perf_counter() - start_time)
        return fitted
