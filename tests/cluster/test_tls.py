"""A failed TLS connection leaves the other connections of its thread intact."""

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest

from eadrm_dist.cluster.tls import ClusterSecurity


def connect_pair(security):
    server_socket, client_socket = socket.socketpair()
    with ThreadPoolExecutor(1) as executor:
        server_context = security.get_listen_args("scheduler")["ssl_context"]
        server = executor.submit(server_context.wrap_socket, server_socket, server_side=True)
        client = security.get_connection_args("worker")["ssl_context"].wrap_socket(client_socket)
        return server.result(), client


def test_a_write_to_a_dead_peer_does_not_fail_a_read_of_another_connection():
    security = ClusterSecurity.temporary()
    (broken, dead_peer), (healthy, live_peer) = connect_pair(security), connect_pair(security)
    with broken, healthy, live_peer:
        healthy.setblocking(False)
        dead_peer.close()
        with pytest.raises((ConnectionError, ssl.SSLEOFError)):
            broken.send(b"task")
        with pytest.raises(ssl.SSLWantReadError):
            healthy.recv(1)
