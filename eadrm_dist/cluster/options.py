"""The options that select a fit's cluster, declared once for Python and the command line."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypedDict

from eadrm_dist.errors import SettingsError
from eadrm_dist.option_types import ChoiceOption, IntegerOption, OptionSet, OptionType, declare_option
from eadrm_dist.tables.formats import FilePath
from eadrm_dist.tables.options import TextOption

POSITIVE_COUNT_OPTION = IntegerOption(1, 10**9)
OPTIONS_BY_CLUSTER_KIND = frozendict(
    local=("workers", "processes"),
    scheduler=("tls_ca_file", "tls_cert", "tls_key"),
    cluster=("jobs", "cores", "memory", "walltime", "queue", "account"),
)


@dataclass
class PathOption(OptionType):
    """A path, which need not exist."""

    metavar: str = "FILE"
    expected: str = "a path"

    def parse_value(self, value: FilePath) -> str:
        return os.fspath(value)


class ReadableFileOption(OptionType):
    """The path of a file that this process can open."""

    metavar = "FILE"
    expected = "a file that exists and is readable"

    def parse_value(self, value: FilePath) -> str:
        try:
            Path(value).open("rb").close()
        except OSError as error:
            raise ValueError(value) from error
        return os.fspath(value)


@dataclass(frozen=True, kw_only=True)
class ClusterOptions(OptionSet):
    """Keyword arguments of `fit_store` and `fit_table`, and options of `eadrm fit`."""

    workers: int | None = declare_option(
        None, POSITIVE_COUNT_OPTION, "The number of threads. Default: one per core.", heading="On this machine"
    )
    processes: int | None = declare_option(
        None, POSITIVE_COUNT_OPTION, "The number of processes for those threads. Default: one, on most machines."
    )
    performance_report: str | None = declare_option(
        None, PathOption("FILE.html"), "Save Dask's performance report. Works with every kind of cluster."
    )

    scheduler: str | None = declare_option(
        None,
        PathOption("ADDRESS|FILE", "an address or a path"),
        "The scheduler's address or scheduler file.",
        heading="On a running Dask cluster",
    )
    tls_ca_file: str | None = declare_option(
        None, ReadableFileOption(), "The certificate authority of a tls:// scheduler."
    )
    tls_cert: str | None = declare_option(None, ReadableFileOption(), "This client's certificate.")
    tls_key: str | None = declare_option(None, ReadableFileOption(), "This client's private key.")

    cluster: str | None = declare_option(
        None,
        ChoiceOption(("slurm", "pbs", "sge", "lsf")),
        "The batch system to submit jobs to.",
        heading="On a batch system",
    )
    jobs: int | None = declare_option(None, POSITIVE_COUNT_OPTION, "The maximum number of jobs at once. Default: 10.")
    cores: int | None = declare_option(None, POSITIVE_COUNT_OPTION, "Cores of each job. Default: 4.")
    memory: str | None = declare_option(
        None, TextOption("SIZE"), "Memory of each job, such as 8GiB. Default: 1GiB a core."
    )
    walltime: str | None = declare_option(None, TextOption("HH:MM:SS"), "Time limit of each job.")
    queue: str | None = declare_option(None, TextOption("NAME"), "The jobs' queue or partition.")
    account: str | None = declare_option(None, TextOption("NAME"), "The account or project to charge.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scheduler and self.cluster:
            raise SettingsError("--cluster does not go with --scheduler.")
        for kind in OPTIONS_BY_CLUSTER_KIND.keys() - {self.kind}:
            for name in self.get_provided_options(kind):
                problem = f"needs --{kind}" if self.kind == "local" else f"does not go with --{self.kind}"
                raise SettingsError(f"--{name.replace('_', '-')} {problem}.")
        report_path = self.performance_report
        if report_path and (Path(report_path).is_dir() or not os.access(Path(report_path).parent, os.W_OK)):
            raise SettingsError(f"Cannot write the report {report_path}. Name a file in a writable directory.")

    @property
    def kind(self) -> str:
        """The key of `OPTIONS_BY_CLUSTER_KIND` that applies."""
        return "scheduler" if self.scheduler else "cluster" if self.cluster else "local"

    @property
    def selects_cluster(self) -> bool:
        """Whether the options ask for a particular cluster, which rules out the use of an existing client."""
        return self.kind != "local" or bool(self.get_provided_options("local"))

    @property
    def is_default(self) -> bool:
        """Whether no option has a value."""
        return not any(vars(self).values())

    def get_provided_options(self, kind: str) -> dict[str, str | int]:
        """Return the options of the cluster kind `kind` that have a value."""
        return {name: value for name in OPTIONS_BY_CLUSTER_KIND[kind] if (value := getattr(self, name))}


class ClusterKeywords(TypedDict, total=False):
    """The types that the fields of `ClusterOptions` accept, for type checkers. A test keeps the two consistent."""

    workers: int | None
    processes: int | None
    performance_report: FilePath | None
    scheduler: FilePath | None
    tls_ca_file: FilePath | None
    tls_cert: FilePath | None
    tls_key: FilePath | None
    cluster: Literal["slurm", "pbs", "sge", "lsf"] | None
    jobs: int | None
    cores: int | None
    memory: str | None
    walltime: str | None
    queue: str | None
    account: str | None
