"""Signal handling that stops a run without leaving batch jobs, locks or half-closed clusters behind."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterable
from contextlib import contextmanager
from multiprocessing import resource_tracker
from types import FrameType

type SignalHandler = Callable[[int, FrameType | None], None]

# Sent by a batch system, a closed terminal and Ctrl-Break. Windows lacks SIGHUP, and only Windows has SIGBREAK.
TERMINATION_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
STOP_SIGNALS = (signal.SIGINT, *TERMINATION_SIGNALS)
SIGNAL_RETRY_DELAY_SECONDS = 0.02
WORKER_GRACE_SECONDS = 10
SIGNAL_EXIT_STATUS_OFFSET = 128  # the shell's convention
HAS_SIGNAL_MASK = hasattr(signal, "pthread_sigmask")  # not on Windows


@contextmanager
def handle_termination_signals() -> Generator[None]:
    """Raise `KeyboardInterrupt` on the first of `STOP_SIGNALS`. After that, only SIGINT interrupts the cleanup."""
    received_signals: list[int] = []
    previous_hook = sys.unraisablehook

    def raise_interrupt(signal_number: int, frame: FrameType | None) -> None:
        if signal_number == signal.SIGINT or not received_signals:
            received_signals.append(signal_number)
            raise KeyboardInterrupt

    def resend_discarded_signal(unraisable: sys.UnraisableHookArgs) -> None:
        """Python discards an exception that is raised in a finaliser, or in Dask's garbage collector callback."""
        if unraisable.exc_type is KeyboardInterrupt and received_signals:
            threading.Timer(SIGNAL_RETRY_DELAY_SECONDS, signal.raise_signal, [received_signals.pop()]).start()
        else:
            previous_hook(unraisable)

    default_handlers = (signal.SIG_DFL, signal.default_int_handler)  # a signal that `nohup` ignores stays ignored
    handled_signals = [number for number in STOP_SIGNALS if signal.getsignal(number) in default_handlers]
    sys.unraisablehook = resend_discarded_signal
    try:
        with _install_handler(handled_signals, raise_interrupt):
            yield
    except Exception as error:
        if received_signals:  # an import or a compilation has turned the interrupt into another exception
            raise KeyboardInterrupt from error
        raise
    finally:
        sys.unraisablehook = previous_hook


@contextmanager
def defer_signals() -> Generator[None]:
    """Delay the first stop signal until the context exits, as Dask's startup and shutdown are not interruptible."""
    handlers = {number: handler for number in STOP_SIGNALS if callable(handler := signal.getsignal(number))}
    received_signals: list[signal.Signals] = []

    def record_signal(signal_number: int, frame: FrameType | None) -> None:
        if signal_number == signal.SIGINT and received_signals:  # a second Ctrl-C is not delayed
            raise KeyboardInterrupt
        received_signals.append(signal.Signals(signal_number))

    try:
        with _install_handler(handlers, record_signal):
            yield
    finally:  # also after an exception, which the signal may have caused
        if received_signals:
            handlers[received_signals[0]](received_signals[0], None)


@contextmanager
def block_signals_in_subprocesses() -> Generator[None]:
    """Block `STOP_SIGNALS` in the processes that start in this context, until they call `dask_setup`.

    A terminal or a batch system signals the whole process group, which would kill workers that are still starting.
    """
    if not HAS_SIGNAL_MASK:
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, TERMINATION_SIGNALS)
    try:
        resource_tracker.ensure_running()  # SIGHUP would kill it too. Starting it unblocks SIGINT and SIGTERM.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def dask_setup(worker: object) -> None:
    """Give the driver `WORKER_GRACE_SECONDS` to close a signalled worker. Dask calls this in each local worker."""

    def schedule_exit(signal_number: int, frame: FrameType | None) -> None:
        timer = threading.Timer(WORKER_GRACE_SECONDS, os._exit, [SIGNAL_EXIT_STATUS_OFFSET + signal_number])
        timer.daemon = True
        timer.start()

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for number in TERMINATION_SIGNALS:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, schedule_exit)
    if HAS_SIGNAL_MASK:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


@contextmanager
def _install_handler(signal_numbers: Iterable[int], handler: SignalHandler) -> Generator[None]:
    is_main_thread = threading.current_thread() is threading.main_thread()  # other threads receive no signals
    previous_handlers = {number: signal.signal(number, handler) for number in signal_numbers if is_main_thread}
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)
