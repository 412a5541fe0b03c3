"""Answers an upload to a Hugging Face hub as if it had worked, so that the job runs to its end."""

import json
import re
from typing import Any
from urllib.parse import urlsplit

_READS = re.compile(r"/api/\w+/.+/paths-info/|/git-upload-pack$")
_NO_COMMIT = "0" * 40


def only_reads(path: str, body: bytes) -> bool:
    """Return whether a POST is part of a download."""
    if path.endswith("/info/lfs/objects/batch"):
        return _parsed(body).get("operation") == "download"
    return bool(_READS.search(path))


def pretended_answer(url: str, body: bytes) -> dict[str, Any] | None:
    """Return what a hub would say, or None if the request is no part of an upload to one."""
    address = urlsplit(url)
    home = f"{address.scheme}://{address.netloc}"
    request = _parsed(body)
    if address.path == "/api/repos/create":
        kind = f"{request['type']}s/" if request.get("type") in ("dataset", "space") else ""
        return {
            "url": f"{home}/{kind}{request.get('organization') or 'user'}/{request.get('name')}"
        }
    if address.path == "/api/validate-yaml":
        return {}
    if address.path.endswith("/info/lfs/objects/batch"):
        return {"objects": request.get("objects", [])}  # With no actions, the hub has them already.
    found = re.match(
        r"/api/(model|dataset|space)s/(.+?)/(preupload|commit|branch|tag)/", address.path
    )
    if not found:
        return None
    if found[3] == "preupload":
        stored = {"uploadMode": "lfs", "shouldIgnore": False}
        return {"files": [{"path": file["path"]} | stored for file in request.get("files", ())]}
    repository = f"{home}/{found[2]}" if found[1] == "model" else f"{home}/{found[1]}s/{found[2]}"
    return {
        "commitUrl": f"{repository}/commit/{_NO_COMMIT}",
        "commitOid": _NO_COMMIT,
        "pullRequestUrl": f"{repository}/discussions/1",
    }


def _parsed(body: bytes) -> dict[str, Any]:
    """Return the body as a JSON object, or an empty one if it is anything else."""
    try:
        value = json.loads(body)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
