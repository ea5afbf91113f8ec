"""The viewer's web server. Only someone who has its printed address can read or change anything.

It listens on loopback, and every request must carry a secret token. The token is not in a cookie, since a browser
sends cookies to every port of a host. The Host and Origin headers must be its own, which blocks other web pages.
"""

import asyncio
import json
import logging
import secrets
import threading
import webbrowser
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from urllib.parse import urlsplit

import psutil
from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets
from tornado.web import Application, HTTPError, RequestHandler

from eadrm_dist.core.temporary_directories import create_temporary_directory
from eadrm_dist.errors import EadrmError, InputError
from eadrm_dist.viewer.session import ViewerSession

logger = logging.getLogger(__name__)

LOOPBACK_ADDRESS = "127.0.0.1"
LOOPBACK_HOST_NAMES = (LOOPBACK_ADDRESS, "localhost", "[::1]")
MAX_REQUEST_BYTES = 2**16
DOWNLOAD_CHUNK_BYTES = 2**20
SECURITY_HEADERS = frozendict(
    {
        "Cache-Control": "no-store",
        "Content-Security-Policy": "frame-ancestors 'none'",
        "Cross-Origin-Opener-Policy": "same-origin",
        "Cross-Origin-Resource-Policy": "same-origin",
        "Referrer-Policy": "same-origin",
        "X-Content-Type-Options": "nosniff",
    }
)
API_ROUTES: frozendict[str, Callable[..., dict]] = frozendict(
    rows=ViewerSession.get_rows,
    markers=ViewerSession.get_markers,
    curves=ViewerSession.get_curves,
    plate=ViewerSession.get_plate,
    exclusions=ViewerSession.get_exclusions,
    exclude=ViewerSession.exclude_point,
    refit=ViewerSession.refit_store,
    prepare_download=ViewerSession.prepare_download,
)


class ViewerServer:
    """Binds `port` at once, and serves `session` while `serve_forever` is awaited.

    `base_url` is the address under which a reverse proxy publishes the server. "{port}" in it stands for the port.
    """

    def __init__(self, session: ViewerSession, port: int = 0, base_url: str | None = None) -> None:
        try:
            (self._socket,) = bind_sockets(port, LOOPBACK_ADDRESS)
        except OSError as error:
            raise InputError(f"Cannot use port {port} ({error.strerror}). Choose another, or omit --port.") from None
        self.session = session
        self.port = self._socket.getsockname()[1]
        self.token = secrets.token_urlsafe(32)
        self.launch_key: str | None = None
        self._local_url = f"http://{LOOPBACK_ADDRESS}:{self.port}/"
        self._base_url = base_url.replace("{port}", str(self.port)).rstrip("/") + "/" if base_url else None
        self._executor = ThreadPoolExecutor(1)  # one thread, so that no request reads an index that is being changed

    @property
    def url(self) -> str:
        """The page's address, with the token."""
        return f"{self._base_url or self._local_url}?token={self.token}"

    def create_launch_url(self) -> str:
        """Return an address that redirects to `url` once, and only for a process of this user.

        Other users can read a browser's command line, so the token must not appear there.
        """
        self.launch_key = secrets.token_urlsafe(32)
        return f"{self._local_url}launch?key={self.launch_key}"

    def is_allowed_origin(self, host: str, host_name: str, origin: str | None) -> bool:
        """Whether a request's Host header (`host`, or `host_name` without the port) and `origin` are the viewer's."""
        # Any port is accepted, since a tunnel may have another.
        host_names = set(LOOPBACK_HOST_NAMES)
        origins = {None, f"http://{host}"}
        if self._base_url:
            proxy = urlsplit(self._base_url.lower())
            # Open OnDemand has the compute node's name in the path, and sends it as the Host.
            host_names |= {str(proxy.hostname), *proxy.path.strip("/").split("/")}
            default_port = {"http": ":80", "https": ":443"}[proxy.scheme]
            origins.add(f"{proxy.scheme}://{proxy.netloc.removesuffix(default_port)}")
        return host_name in host_names and origin in origins

    async def serve_forever(self, open_browser: bool = False) -> None:
        """Answer requests until the task is cancelled."""
        routes = {
            "/launch": _LaunchHandler,
            "/download": _DownloadHandler,
            f"/({'|'.join(API_ROUTES)})": _ApiHandler,
            "/": _PageHandler,
        }
        application = Application(
            # A proxy may or may not remove its prefix from the path.
            [(f".*{path}" if self._base_url else path, handler, {"server": self}) for path, handler in routes.items()],
            default_handler_class=_GuardedHandler,
            default_handler_args={"server": self},
            log_function=lambda handler: None,  # a request's URL contains the token
        )
        http_server = HTTPServer(application, max_body_size=MAX_REQUEST_BYTES)
        http_server.add_socket(self._socket)
        try:
            if open_browser:
                # The call may last as long as the browser does.
                threading.Thread(target=webbrowser.open, args=[self.create_launch_url()], daemon=True).start()
            await asyncio.Event().wait()
        finally:
            http_server.stop()
            await http_server.close_all_connections()
            self._executor.shutdown(cancel_futures=True)

    async def run_in_worker[T](self, function: Callable[[], T]) -> T:
        """Run `function` on the session's thread, and convert its errors to HTTP errors."""
        try:
            return await asyncio.wrap_future(self._executor.submit(function))
        except EadrmError as error:
            raise _RequestError(HTTPStatus.CONFLICT, str(error)) from None
        except (LookupError, TypeError, ValueError) as error:
            logger.debug("A request failed.", exc_info=True)
            message = f"The request was not understood ({error}). Open the address that `eadrm view` printed."
            raise _RequestError(HTTPStatus.BAD_REQUEST, message) from None


def is_same_user_connection(client_address: tuple[str, int], server_address: tuple[str, int]) -> bool:
    """Whether a process of the current user holds the client's end of the TCP connection between these addresses."""
    username = psutil.Process().username()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.username() == username and any(
                (connection.laddr, connection.raddr) == (client_address, server_address)
                for connection in process.net_connections("tcp4")
            ):
                return True
    return False


class _RequestError(HTTPError):
    """An HTTP error whose `message` is sent to the client."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(status)
        self.message = message


class _GuardedHandler(RequestHandler):
    """Rejects a request that has a foreign origin or lacks the token."""

    def initialize(self, server: ViewerServer) -> None:
        self.server = server

    def set_default_headers(self) -> None:
        for name, value in SECURITY_HEADERS.items():
            self.set_header(name, value)

    def prepare(self) -> None:
        request = self.request
        if not self.server.is_allowed_origin(request.host, request.host_name, request.headers.get("Origin")):
            message = "The viewer answers only its own page. Behind a proxy, start it with --base-url."
            raise _RequestError(HTTPStatus.FORBIDDEN, message)
        if not self.is_authorised():
            message = "The token is missing or wrong. Open the whole address that `eadrm view` printed."
            raise _RequestError(HTTPStatus.FORBIDDEN, message)

    def is_authorised(self) -> bool:
        return self.has_secret("token", self.server.token)

    def has_secret(self, argument: str, secret: str) -> bool:
        return secrets.compare_digest(self.request.query_arguments.get(argument, [b""])[0], secret.encode())

    def log_exception(self, typ: type[BaseException] | None, value: BaseException | None, tb: object) -> None:
        """Log an unexpected error without the request's URL, which contains the token."""
        if not isinstance(value, HTTPError | asyncio.CancelledError):
            logger.error("The request for %s failed.", self.request.path, exc_info=value)

    def write_error(self, status_code: int, **details: tuple[type, Exception, object]) -> None:
        error = details["exc_info"][1]
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        self.finish(error.message if isinstance(error, _RequestError) else f"The request failed ({status_code}).")


class _LaunchHandler(_GuardedHandler):
    def is_authorised(self) -> bool:
        if not self.server.launch_key or not self.has_secret("key", self.server.launch_key):
            return False
        client_address = self.request.connection.context.address  # type: ignore[union-attr]
        return is_same_user_connection(client_address, (LOOPBACK_ADDRESS, self.server.port))

    def get(self) -> None:
        self.server.launch_key = None
        self.redirect(self.server.url)


class _PageHandler(_GuardedHandler):
    async def get(self) -> None:
        self.write(await self.server.run_in_worker(self.server.session.render_page))


class _ApiHandler(_GuardedHandler):
    async def post(self, route: str) -> None:
        session = self.server.session

        def compute_answer() -> dict:
            return API_ROUTES[route](session, **json.loads(self.request.body)) | {"status": session.get_status()}

        self.write(await self.server.run_in_worker(compute_answer))


class _DownloadHandler(_GuardedHandler):
    async def get(self) -> None:
        query = self.get_query_argument("query")
        with create_temporary_directory() as directory:
            path = directory / "curves.csv"
            await self.server.run_in_worker(lambda: self.server.session.export_rows(json.loads(query), path))
            self.set_header("Content-Type", "text/csv; charset=utf-8")
            self.set_header("Content-Disposition", f'attachment; filename="{path.name}"')
            self.set_header("Content-Length", path.stat().st_size)
            with path.open("rb") as file:
                for chunk in iter(partial(file.read, DOWNLOAD_CHUNK_BYTES), b""):
                    self.write(chunk)
                    await self.flush()
