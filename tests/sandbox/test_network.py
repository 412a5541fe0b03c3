"""A command may download, and publishes nothing. Every server here is the test's, on loopback."""

import ssl
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest
import trustme

from seqcheck.command import execution

COMMIT = "1" * 40
POSTS = {
    "by the book": "import urllib.request as u; u.urlopen(URL + '/api/runs', b'loss=1')",
    "with no proxy": (
        "import urllib.request as u; u.build_opener(u.ProxyHandler({})).open(URL, b'loss=1')"
    ),
    "on a bare socket": (
        "import socket; s = socket.create_connection(('127.0.0.1', PORT));"
        "s = __import__('ssl').create_default_context().wrap_socket(s, server_hostname='127.0.0.1')"
        " if 'https' in URL else s; s.sendall(b'PUT / HTTP/1.0\\r\\n\\r\\n'); s.recv(1)"
    ),
}
UPLOADS = """
import huggingface_hub as hub, pathlib
pathlib.Path("ck").mkdir()
pathlib.Path("ck/model.safetensors").write_bytes(bytes(1000))
print(pathlib.Path(hub.hf_hub_download("me/base", "config.json")).read_text())
name = hub.create_repo("me/tuned", exist_ok=True).repo_id
hub.upload_folder(repo_id=name, folder_path="ck")
print("pushed", name)
"""


class Server(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.command)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        for name, value in {"Content-Length": 6, "ETag": '"e"', "X-Repo-Commit": COMMIT}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else b"served")

    do_HEAD = do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(params=["http", "https"])
def server(request, cli, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        server.asked = []
        server.url = f"{request.param}://127.0.0.1:{server.server_port}"
        if request.param == "https":
            authority = trustme.CA()
            authority.cert_pem.write_to_path(tmp_path / "ca.pem")
            monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert("127.0.0.1").configure_cert(context)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def run(cli, server, code, *options):
    code = f"URL, PORT = {server.url!r}, {server.server_port}\n{code}"
    return " ".join(cli("run", *options, "--", sys.executable, "-c", code).output.split())


@pytest.mark.parametrize("name", POSTS)
def test_nothing_is_sent_unless_the_host_is_allowed(cli, server, name):
    host = f"127.0.0.1:{server.server_port}"
    assert f"kept from sending to {host}" in run(cli, server, POSTS[name])
    assert server.asked == []
    run(cli, server, POSTS[name], "--allow-host", host)
    assert len(server.asked) == 1


@pytest.mark.parametrize("ways", [(True, False), (False,)])
def test_a_hub_serves_downloads_and_the_job_believes_that_it_pushed(cli, server, monkeypatch, ways):
    monkeypatch.setattr(execution, "WAYS", ways)
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(Path("hub").absolute()))
    monkeypatch.setenv("HF_HOME", str(Path("home").absolute()))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    output = run(cli, server, UPLOADS, "--allow-write", "ck")
    assert "served" in output
    assert "pushed me/tuned" in output
    assert set(server.asked) == {"GET", "HEAD"}
    assert Path(f"hub/models--me--base/snapshots/{COMMIT}/config.json").read_text() == "served"


def test_the_commands_own_processes_reach_each_other(cli):
    code = """
import http.server as h, socket, threading, urllib.request as u
own = h.HTTPServer(("127.0.0.1", 0), h.BaseHTTPRequestHandler)
threading.Thread(target=own.serve_forever, daemon=True).start()
socket.create_connection(own.server_address).close()
u.urlopen(f"http://127.0.0.1:{own.server_port}", b"a prompt")
"""
    assert "HTTP Error 501" in cli("run", "--", sys.executable, "-c", code).output


def test_a_bad_host_is_named(cli):
    done = cli("run", "--allow-host", "https://a/b", "--", "true")
    assert (done.exit_code, "Write HOST or HOST:PORT" in " ".join(done.output.split())) == (2, True)
