"""A package index on loopback, whose releases break and fix a collator in known places."""

import io
import json
import sys
import threading
import zipfile
from contextlib import contextmanager
from datetime import datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SOUND, CROSSES = "[-100, *labels[1:]]", "labels"
LATER_PYTHON = f"Requires-Python: >=3.{sys.version_info.minor + 1}"
NEEDS_BASE = "Requires-Dist: toybase"


def _pack(labels):
    return f"from toybase import START\ndef masked(labels): return {labels}"


# One a day, in this order.
RELEASES = [
    ("toybase", "1", "START = 0", ""),
    ("toypack", "1.0", _pack(SOUND), NEEDS_BASE),
    ("toypack", "1.1", _pack(SOUND), NEEDS_BASE),
    ("toybase", "2", "START = 0", ""),
    ("toypack", "1.2", _pack(CROSSES), NEEDS_BASE),
    ("toypack", "1.3", _pack(CROSSES), NEEDS_BASE),
    ("toypack", "1.4", _pack(SOUND), f"{NEEDS_BASE}>=99"),
    ("toypack", "1.5", _pack(SOUND), LATER_PYTHON),
    ("toypack", "1.10", _pack(SOUND), NEEDS_BASE),
    ("toybase", "3", "START = 5", ""),
    ("toypack", "2.0", _pack(SOUND), NEEDS_BASE),
]

COLLATOR = """
import toypack

def collate(rows):
    return {
        "input_ids": [[t for row in rows for t in row["input_ids"]]],
        "labels": [[t for row in rows if row["labels"] for t in toypack.masked(row["labels"])]],
        "position_ids": [[toypack.START + p for row in rows for p in range(len(row["labels"]))]],
    }
"""


def _wheel(name, version, source, line):
    info, file = f"{name}-{version}.dist-info", io.BytesIO()
    with zipfile.ZipFile(file, "w") as wheel:
        wheel.writestr(f"{name}.py", source)
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{line}\n"
        wheel.writestr(f"{info}/METADATA", metadata)
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    return file.getvalue()


def _pages():
    pages, listed = {}, {}
    for day, (name, version, source, line) in enumerate(RELEASES):
        file = f"{name}-{version}-py3-none-any.whl"
        pages[f"/{file}"] = _wheel(name, version, source, line)
        uploaded = f"{(datetime(2020, 1, 1) + timedelta(day)).isoformat()}Z"
        entry = {"filename": file, "url": f"/{file}", "hashes": {}, "upload-time": uploaded}
        if line == LATER_PYTHON:
            entry["requires-python"] = line.split()[1]
        listed.setdefault(name, []).append(entry)
    return pages | {f"/{n}/": json.dumps({"files": files}).encode() for n, files in listed.items()}


@contextmanager
def serving(refusing=None):
    """Gives the index's URL, and a list of the paths that it is asked for.

    `refusing` is a status that it gives to every request.
    """
    pages, asked = _pages(), []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_response(refusing or (200 if self.path in pages else 404))
            self.send_header("Content-Type", "application/vnd.pypi.simple.v1+json")
            self.send_header("Content-Length", len(pages.get(self.path, b"")))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(pages.get(self.path, b""))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()
