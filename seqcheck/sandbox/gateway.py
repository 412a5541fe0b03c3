"""The proxy through which a command reaches other servers. It passes on downloads, and no uploads.

A hub serves both at one address, so the gateway must read HTTPS. It does so with a certificate
authority that only the command trusts, and whose key is gone when the run ends.
"""

import json
import os
import select
import socket
import ssl
import urllib.request
from collections.abc import Iterator, Sequence
from functools import cached_property
from http.client import HTTPException
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import urlsplit

import trustme

from seqcheck.sandbox import hub
from seqcheck.sandbox.peers import Peers

_PROXIES = ("http_proxy", "https_proxy", "all_proxy")
_BUNDLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "AWS_CA_BUNDLE",
)
_ONE_HOP = ("connection", "proxy-connection", "keep-alive", "transfer-encoding", "expect")
_READING = ("GET", "HEAD", "OPTIONS")
_CHUNK = 1 << 20


class Gateway(ThreadingTCPServer):
    """An HTTP proxy on loopback. It writes the certificates for the command into `folder`."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, peers: Peers, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Exchange)
        self.peers = peers
        self.authority = trustme.CA()
        self._bundle = folder / "certificates.pem"
        peers.own_ports.add(self.server_address[1])
        usual = b"".join(file.read_bytes() + b"\n" for file in _trusted_files())
        self._bundle.write_bytes(usual + self.authority.cert_pem.bytes())

    def variables(self) -> dict[str, str]:
        """Return the environment variables that make a program use and trust this proxy."""
        proxies = dict.fromkeys(_PROXIES, f"http://127.0.0.1:{self.server_address[1]}")
        proxies["no_proxy"] = ""
        proxies |= {name.upper(): value for name, value in proxies.items()}
        return proxies | dict.fromkeys(_BUNDLES, str(self._bundle))

    @cached_property
    def opener(self) -> urllib.request.OpenerDirector:
        """The client for real servers, which uses the user's own proxy and certificates.

        It has no handler for redirects or errors, which go back to the command as they are.
        """
        context = ssl.create_default_context()
        for file in _trusted_files():
            context.load_verify_locations(file)
        opener = urllib.request.OpenerDirector()
        opener.add_handler(urllib.request.ProxyHandler())
        opener.add_handler(urllib.request.HTTPHandler())
        opener.add_handler(urllib.request.HTTPSHandler(context=context))
        return opener

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Print nothing. The command sees its connection end, and reports that itself."""


def _trusted_files() -> set[Path]:
    """Return the certificate bundles that the user trusts: the system's, and those in variables."""
    names = [ssl.get_default_verify_paths().cafile, *map(os.environ.get, _BUNDLES)]
    return {Path(name) for name in names if name and os.path.isfile(name)}


class _Exchange(BaseHTTPRequestHandler):
    """Handles one request, after which the connection is closed."""

    server: Gateway
    origin = ""
    """Inside a CONNECT, the scheme and the host of the server that the command asked for."""

    def do_CONNECT(self) -> None:
        """Tunnel to an open server. For any other, act as the server, to read the request."""
        address = urlsplit(f"//{self.path}")
        host = address.hostname or ""
        port = address.port or 443
        is_direct = "https" not in urllib.request.getproxies() or urllib.request.proxy_bypass(host)
        if is_direct and self.server.peers.is_open(host, port):
            self._tunnel(host, port)
            return
        self._start(200)
        connection = self.connection
        self.origin = f"http://{self.path}"
        if connection.recv(1, socket.MSG_PEEK) == b"\x16":  # A TLS handshake.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.server.authority.issue_cert(host).configure_cert(context)
            connection = context.wrap_socket(connection, server_side=True)
            self.origin = f"https://{self.path.removesuffix(':443')}"
        with connection:
            self.request = connection
            self.setup()
            self.handle_one_request()
            self.finish()

    def _tunnel(self, host: str, port: int) -> None:
        """Copy bytes both ways between the command and the server, until either closes."""
        with socket.create_connection((host, port)) as remote:
            self._start(200)
            others = {self.connection: remote, remote: self.connection}
            while True:
                ready = select.select(list(others), [], [])[0][0]
                if not (data := ready.recv(_CHUNK)):
                    return
                others[ready].sendall(data)

    def do_GET(self) -> None:
        """Forward a download, pretend that an upload to a hub worked, and refuse the rest."""
        url = self.origin + self.path
        address = urlsplit(url)
        host = address.hostname or ""
        port = address.port or (443 if address.scheme == "https" else 80)
        body = b"".join(self._body())
        is_download = self.command in _READING or hub.only_reads(address.path, body)
        if is_download or self.server.peers.is_open(host, port):
            self._forward(url, body)
        elif (pretended := hub.pretended_answer(url, body)) is not None:
            self._say(200, pretended)
        else:
            self.server.peers.refuse(host, port)
            self._say(403, {"error": "seqcheck lets a command download, and send nothing."})

    do_HEAD = do_OPTIONS = do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def _body(self) -> Iterator[bytes]:
        if self.headers.get("Expect", "").lower() == "100-continue":
            self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if self.headers.get("Transfer-Encoding", "").lower() != "chunked":
            yield self.rfile.read(int(self.headers.get("Content-Length", 0)))
            return
        while size := int(self.rfile.readline().partition(b";")[0], 16):
            yield self.rfile.read(size)
            self.rfile.readline()
        self.rfile.readline()

    def _forward(self, url: str, body: bytes) -> None:
        headers = {
            name: text for name, text in self.headers.items() if name.lower() not in _ONE_HOP
        }
        request = urllib.request.Request(url, body or None, headers, method=self.command)
        try:
            response = self.server.opener.open(request)
        except (OSError, HTTPException):
            return  # A dropped connection tells a library that it is offline. A status would not.
        with response:
            kept = [pair for pair in response.headers.items() if pair[0].lower() not in _ONE_HOP]
            self._start(response.status, kept)
            while data := response.read1(_CHUNK):
                self.wfile.write(data)

    def _say(self, status: int, content: object) -> None:
        body = json.dumps(content).encode()
        self._start(
            status, [("Content-Type", "application/json"), ("Content-Length", str(len(body)))]
        )
        self.wfile.write(body)

    def _start(self, status: int, headers: Sequence[tuple[str, str]] = ()) -> None:
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, since an address may hold a secret."""
