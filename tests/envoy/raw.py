"""Requests that an HTTP client library won't send: odd paths, trailers, headers without their body."""

import http.client
import socket

import h2.connection
import h2.events

from tests.people import bearer

HEADERS = {"content-type": "application/json", **bearer("acme")}


def connect(site, protocol="http/1.1"):
    context = site.tls()
    context.set_alpn_protocols([protocol])
    return context.wrap_socket(socket.create_connection(("127.0.0.1", site.port), 30), server_hostname="localhost")


def head(method, path, headers):
    lines = [f"{method} {path} HTTP/1.1", "host: localhost", *(f"{name}: {text}" for name, text in headers.items())]
    return ("\r\n".join(lines) + "\r\n\r\n").encode()


def read_response(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    response.content = response.read()
    return response


def http1(site, method, path, headers, payload=b""):
    with connect(site) as connection:
        connection.sendall(head(method, path, headers) + payload)
        return read_response(connection)


def http2_with_trailers(site, body):
    """The status of a POST whose stream is ended by trailers."""
    with connect(site, "h2") as connection:
        peer = h2.connection.H2Connection()
        peer.initiate_connection()
        pseudo = {":method": "POST", ":scheme": "https", ":authority": "localhost", ":path": "/v1/completions"}
        peer.send_headers(1, list((pseudo | HEADERS).items()))
        if body:
            peer.send_data(1, body)
        peer.send_headers(1, [("x-checksum", "1")], end_stream=True)
        while True:
            connection.sendall(peer.data_to_send())
            data = connection.recv(65536)
            assert data, "Envoy closed the connection"
            for event in peer.receive_data(data):
                if isinstance(event, h2.events.ResponseReceived):
                    return int(dict(event.headers)[b":status"])


def ask_and_never_read(site, protocol, headers=HEADERS):
    """An open connection that has sent a POST. On HTTP/2, the window for the reply stays at 64 KiB."""
    connection = connect(site, protocol)
    if protocol == "http/1.1":
        connection.sendall(head("POST", "/v1/completions", headers | {"content-length": 2}) + b"{}")
        return connection
    peer = h2.connection.H2Connection()
    peer.initiate_connection()
    pseudo = {":method": "POST", ":scheme": "https", ":authority": "localhost", ":path": "/v1/completions"}
    peer.send_headers(1, list((pseudo | headers).items()))
    peer.send_data(1, b"{}", end_stream=True)
    connection.sendall(peer.data_to_send())
    return connection
