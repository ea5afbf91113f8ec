"""TLS connections whose failures stay apart, so that a dead worker does not close the scheduler's other connections.

After a failed write, Python 3.15 leaves the error in OpenSSL's queue, which belongs to the thread. The next read of
any other connection in that event loop then raises the same `BrokenPipeError`.
"""

import ssl
from contextlib import suppress
from typing import Any

from distributed import Security


class ClusterSecurity(Security):
    """Dask's TLS configuration, with sockets that clear OpenSSL's error queue after a failure."""

    def get_connection_args(self, role: str) -> dict[str, Any]:
        """Return the keyword arguments for a connection of `role`."""
        return _set_socket_class(super().get_connection_args(role))

    def get_listen_args(self, role: str) -> dict[str, Any]:
        """Return the keyword arguments for a listener of `role`."""
        return _set_socket_class(super().get_listen_args(role))


class _ErrorClearingSocket(ssl.SSLSocket):
    def send(self, *arguments: Any) -> int:
        try:
            return super().send(*arguments)
        except ConnectionError:
            _clear_error_queue()
            raise

    def read(self, *arguments: Any) -> bytes:
        try:
            return super().read(*arguments)
        except ConnectionError:
            _clear_error_queue()
            raise


def _set_socket_class(arguments: dict[str, Any]) -> dict[str, Any]:
    arguments["ssl_context"].sslsocket_class = _ErrorClearingSocket
    return arguments


def _clear_error_queue() -> None:
    """Call `ERR_clear_error`, which `ssl` does not expose, by way of a cipher list that it rejects."""
    with suppress(ssl.SSLError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("invalid")
