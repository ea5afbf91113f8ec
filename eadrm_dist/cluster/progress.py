"""A fit's progress, rate and summary, as printed on standard error."""

import math
import socket
import time
from collections import deque
from collections.abc import Callable, Generator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

import psutil
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from eadrm_dist.inference.summary import Summary

LOG_INTERVAL_SECONDS = 10
RATE_WINDOW_SECONDS = 300
MIN_REPORTED_SECONDS = 0.01
MIN_REPORTED_RATE = 2  # curves a second; a lower rate would be misleading once rounded


def format_ssh_tunnel_command(port: int) -> str:
    """Return the command with which another machine forwards this host's loopback `port` to its own."""
    # Unlike `getpass.getuser`, psutil does not fail for a container's user ID that has no name.
    return f"ssh -N -L {port}:127.0.0.1:{port} {psutil.Process().username()}@{socket.gethostname()}"


class StageProgress:
    """The number of curves that a stage has completed, including those of earlier runs, and its recent rate."""

    def __init__(self, title: str, total: int, completed: int) -> None:
        self.title = title
        self.total = total
        self.completed = completed
        self.rate: float | None = None  # curves a second, in this run only
        self._samples = deque([(time.perf_counter(), completed)])

    def add_curves(self, curve_count: int) -> None:
        """Count `curve_count` more curves as completed, and update the rate over `RATE_WINDOW_SECONDS`."""
        now = time.perf_counter()
        self.completed += curve_count
        while len(self._samples) > 1 and now - self._samples[1][0] > RATE_WINDOW_SECONDS:
            self._samples.popleft()
        start_time, start_count = self._samples[0]
        self.rate = (self.completed - start_count) / max(now - start_time, MIN_REPORTED_SECONDS)
        self._samples.append((now, self.completed))

    def __str__(self) -> str:
        text = f"{self.title}: {self.completed:,} of {self.total:,} curves"
        if not self.rate or self.completed >= self.total:
            return text
        time_left = timedelta(seconds=math.ceil((self.total - self.completed) / self.rate))
        rate_text = f"{self.rate:,.0f}" if self.rate >= MIN_REPORTED_RATE else f"{self.rate:.2g}"
        return f"{text}, {rate_text} curves a second, {time_left} left"

    def to_event(self) -> dict[str, str | int]:
        """Return the fields that `dashboard.html` shows."""
        return {"text": str(self), "completed": int(self.completed), "total": int(self.total)}


class ProgressReporter:
    """Prints a fit's progress and summary on standard error, if `visible`."""

    def __init__(self, visible: bool) -> None:
        self.console = Console(stderr=True, quiet=not visible, markup=False, emoji=False, highlight=False)
        self.stage: StageProgress | None = None  # the current stage, or the last one
        self._compilation_seconds = 0.0
        self._compilation_end_time = -math.inf
        self._has_announced_compilation = False

    def print_lines(self, *lines: str) -> None:
        """Print `lines` as plain text, without wrapping."""
        self.console.print("\n".join(lines), soft_wrap=True)

    def report_compilation(self, seconds: float) -> None:
        """Record that a compilation starts (`seconds` is 0) or has taken `seconds`. Overlapping time counts once."""
        if not self._has_announced_compilation:
            self._has_announced_compilation = True
            self.print_lines("Compiling the kernels for this processor. They are kept, so the next fit starts at once.")
        if seconds:
            self._compilation_seconds += min(seconds, time.perf_counter() - self._compilation_end_time)
            self._compilation_end_time = time.perf_counter()

    def report_summary(self, summary: Summary, fitted_count: int, elapsed_seconds: float) -> None:
        """Print the rate at which `fitted_count` curves were fitted, excluding compilation, and then `summary`."""
        seconds = max(elapsed_seconds - self._compilation_seconds, MIN_REPORTED_SECONDS)
        line = f"Fitted {fitted_count:,} curve{'s' * (fitted_count != 1)} in {seconds:.{1 if seconds >= 1 else 2}f} s"
        if fitted_count > 1 and fitted_count / seconds >= MIN_REPORTED_RATE:
            line += f", {fitted_count / seconds:,.0f} curves a second"
        if self._compilation_seconds:
            line += f", besides {self._compilation_seconds:.1f} s of compiling"
        self.print_lines(f"{line}." if fitted_count else "No curve needed fitting.")
        if kept_count := summary.statuses.total() - fitted_count:
            self.print_lines(f"Kept {kept_count:,} from before.")
        self.print_lines(*summary.format_lines())

    @contextmanager
    def track_progress(self, title: str, total: int, completed: int = 0) -> Generator[Callable[[int], None]]:
        """Yield a function that adds completed curves. A terminal shows a bar, and a log file gets periodic lines."""
        stage = self.stage = StageProgress(title, total, completed)
        has_bar = (self.console.is_terminal or self.console.is_jupyter) and not self.console.quiet
        bar = Progress(
            BarColumn(bar_width=None),
            TextColumn("{task.fields[stage]}", markup=False),
            console=self.console,
            transient=True,
            refresh_per_second=4,
        )
        task_id = bar.add_task(title, total=total, completed=completed, stage=stage)
        last_log_time = time.monotonic()

        def add_curves(curve_count: int) -> None:
            nonlocal last_log_time
            stage.add_curves(curve_count)
            bar.advance(task_id, curve_count)
            if not has_bar and time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS:
                last_log_time = time.monotonic()
                self.print_lines(str(stage))

        with bar if has_bar else nullcontext():
            yield add_curves
