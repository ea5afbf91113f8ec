"""The decorators that compile kernels, and listeners for compilation events."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import register_jitable

from eadrm_dist.simd.cache import KernelCache, Signature

type CompilationListener = Callable[[float], None]

# No check for division by zero, and no reference counting.
_NUMBA_OPTIONS: frozendict[str, Any] = frozendict(error_model="numpy", _nrt=False)
_listeners: list[CompilationListener] = []


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate `function` as a kernel: compiled on first call, cached on disk, and run without the GIL.

    A kernel cannot allocate memory, so its caller passes every array.
    """
    dispatcher = numba.njit(function, nogil=True, no_cfunc_wrapper=True, **_NUMBA_OPTIONS)  # type: ignore[call-overload]
    dispatcher._cache = cache = KernelCache(function)
    load_or_compile = dispatcher.compile

    def compile_once(signature: Signature) -> object:
        with global_compiler_lock, _disable_loop_vectorisation():
            if signature in dispatcher.overloads or cache.read_entry(signature):
                return load_or_compile(signature)
            with _notify_listeners(), cache.lock_entry(signature):
                return load_or_compile(signature)

    dispatcher.compile = compile_once
    return dispatcher


def kernel_helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate `function` so that kernels can call it. It is always inlined."""
    return register_jitable(forceinline=True, **_NUMBA_OPTIONS)(function)


@contextmanager
def observe_compilation(listener: CompilationListener) -> Iterator[None]:
    """Call `listener` with 0 when this process starts to compile a kernel, and with the elapsed seconds at the end."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextmanager
def _notify_listeners() -> Iterator[None]:
    start_time = time.perf_counter()
    for listener in tuple(_listeners):
        listener(0)
    yield
    for listener in tuple(_listeners):
        listener(time.perf_counter() - start_time)


@contextmanager
def _disable_loop_vectorisation() -> Iterator[None]:
    """Disable LLVM's loop vectoriser, which would turn a lanewise kernel's copy loops into slow gathers and scatters.

    The setting is global, so it is restored afterwards for the user's own Numba functions.
    """
    config = vars(numba.config)
    previous_setting = config["LOOP_VECTORIZE"]
    config["LOOP_VECTORIZE"] = 0
    try:
        yield
    finally:
        config["LOOP_VECTORIZE"] = previous_setting
