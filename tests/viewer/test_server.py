"""Access control of the viewer's server, directly and behind a proxy."""

import http.client
import json
import socket
from urllib.parse import urlsplit

import psutil
import pytest

import eadrm_dist as ed
from eadrm_dist.viewer import server as server_module
from eadrm_dist.viewer.server import API_ROUTES, ViewerServer, is_same_user_connection
from eadrm_dist.viewer.session import ViewerSession

ROWS_BODY = json.dumps({"table": "curves", "query": {}})
REQUESTS = [
    *(("GET", path) for path in ("/?", "/download?query={}&", "/launch?key=&", "/other?")),
    *(("POST", f"/{route}?") for route in API_ROUTES),
]


@pytest.fixture(scope="module")
def session():
    return ViewerSession(ed.fit(ed.simulate(30, seed=1)), "secret screen", "effect")


def send_request(server, method, path, body=ROWS_BODY, **headers):
    """Return the status of the response, and its Location header or else its body."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request(method, path, body if method == "POST" else None, headers)
    response = connection.getresponse()
    return response.status, response.getheader("Location") or response.read().decode()


@pytest.mark.parametrize("base_url", [None, "https://hub.example/proxy/"])
def test_every_request_needs_the_token(start_server, session, base_url):
    server = start_server(session, base_url=base_url)
    for method, path in REQUESTS:
        for token in ("", "token=", f"token={server.token[:-1]}", "token=%C3%A9%FF"):
            status, text = send_request(server, method, path + token)
            assert (status, "token is missing or wrong" in text) == (403, True)
    status, text = send_request(server, "POST", f"/rows?token={server.token}")
    assert (status, json.loads(text)["rowCount"]) == (200, 30)
    assert server.token != start_server(session).token


@pytest.mark.parametrize("base_url", [None, "https://hub.example/proxy/"])
def test_another_origin_is_refused_even_with_the_token(start_server, session, base_url):
    server = start_server(session, base_url=base_url)
    path = f"/rows?token={server.token}"
    for headers in ({"Host": "other.example"}, {"Origin": "http://other.example"}, {"Origin": "http://127.0.0.1:1"}):
        assert send_request(server, "POST", path, **headers)[0] == 403
    tunnel_headers = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    assert send_request(server, "POST", path, **tunnel_headers)[0] == 200


@pytest.mark.parametrize(
    ("prefix", "host"),
    [("/user/ada/proxy/{port}", "hub.example"), ("/node/gpu7/8888/proxy/{port}", "gpu7:8888")],
    ids=["JupyterHub", "Open OnDemand"],
)
def test_a_proxy_is_served_only_with_its_base_url(start_server, session, prefix, host):
    headers = {"Host": host, "Origin": "https://hub.example"}
    direct = start_server(session)
    status, text = send_request(direct, "POST", f"/rows?token={direct.token}", **headers)
    assert (status, "--base-url" in text) == (403, True)

    server = start_server(session, base_url=f"https://hub.example{prefix}")
    prefix = prefix.format(port=server.port)
    assert server.url == f"https://hub.example{prefix}/?token={server.token}"
    for forwarded_prefix in ("", prefix):
        assert send_request(server, "GET", f"{forwarded_prefix}/?token={server.token}", Host=host)[0] == 200
        assert send_request(server, "POST", f"{forwarded_prefix}/rows?token={server.token}", **headers)[0] == 200


def test_the_launch_address_hides_the_token_and_works_once_for_the_same_user(start_server, session, monkeypatch):
    server = start_server(session)
    launch_url = server.create_launch_url()
    assert server.token not in launch_url
    path = f"/launch?{urlsplit(launch_url).query}"
    with monkeypatch.context() as patch:
        patch.setattr(server_module, "is_same_user_connection", lambda *addresses: False)
        assert send_request(server, "GET", path)[0] == 403
    assert send_request(server, "GET", path) == (302, server.url)
    assert send_request(server, "GET", path)[0] == 403


def test_a_connection_belongs_to_the_user_only_while_one_of_their_processes_holds_it():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()) as client:
            addresses = client.getsockname(), listener.getsockname()
            assert is_same_user_connection(*addresses)
        assert not is_same_user_connection(*addresses)


def test_the_server_listens_only_on_loopback(start_server, session):
    server = start_server(session, base_url="https://hub.example/proxy/")
    addresses = [connection.laddr for connection in psutil.Process().net_connections() if connection.status == "LISTEN"]
    assert [address.ip for address in addresses if address.port == server.port] == ["127.0.0.1"]


def test_a_malformed_request_gets_a_message(start_server, session):
    server = start_server(session)
    for route, body in (("rows", "{"), ("curves", "[]"), ("plate", '{"index": 0}')):
        status, text = send_request(server, "POST", f"/{route}?token={server.token}", body)
        assert (status, "not understood" in text) == (400, True)
    status, text = send_request(server, "POST", f"/curves?token={server.token}", '{"rows": [30], "focus": 30}')
    assert (status, "no curve at position 30" in text) == (409, True)


def test_a_port_in_use_is_reported(session):
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(ed.InputError, match="Choose another"):
        ViewerServer(session, listener.getsockname()[1])
