"""A stand-in for the Hugging Face hub on loopback, with one model whose main branch can move."""

import contextlib
import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

MODEL = "someone/model"


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}  # by commit, then by name
        self.branches = {}
        self.inject = lambda path: None  # may return a status to answer with
        self.paths = []
        self.listed_commit = None  # a mirror may list a commit that it does not hold

    def push(self, folder, branch="main"):
        commit = hashlib.sha1(f"{len(self.files)}".encode()).hexdigest()
        self.files[commit] = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        self.branches[branch] = commit
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = urlsplit(self.path).path
        hub.paths.append(path)
        if status := hub.inject(path):
            return self._reply(status)
        if MODEL not in path:
            return self._reply(404, headers={"X-Error-Code": "RepoNotFound"})
        # The path goes on with nothing, /revision/REVISION, /tree/REVISION or /resolve/REVISION/FILE.
        action, revision, *file = path.partition(MODEL)[2].split("/")[1:] or ["revision", "main"]
        commit = hub.branches.get(revision, revision)
        if commit not in hub.files:
            return self._reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = hub.files[commit]
        if action == "resolve":
            if file[0] not in files:
                return self._reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
            content = files[file[0]]
            return self._reply(200, content, {"X-Repo-Commit": commit, "ETag": _id_of(content)})
        if action == "tree":
            answer = [
                {"type": "file", "path": name, "size": len(content), "oid": _id_of(content)}
                for name, content in files.items()
            ]
        else:
            answer = {
                "id": MODEL,
                "sha": hub.listed_commit or commit,
                "siblings": [{"rfilename": name} for name in files],
            }
        return self._reply(200, json.dumps(answer).encode())

    do_HEAD = do_GET

    def _reply(self, status, body=b"", headers=None):
        self.send_response_only(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _id_of(content):
    return hashlib.sha1(content).hexdigest()


@contextlib.contextmanager
def fake_hub():
    with FakeHub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def use(hub_url, cache, set_attribute=setattr):
    """Points this process's hub client, which has read its environment already, at a fake and a cache."""
    from huggingface_hub import constants

    set_attribute(constants, "ENDPOINT", hub_url)
    set_attribute(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub_url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    set_attribute(constants, "HF_HUB_CACHE", str(cache))
    set_attribute(constants, "HF_HUB_OFFLINE", False)
    set_attribute(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    set_attribute(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)


def use_the_environments():
    use(os.environ["HF_ENDPOINT"], Path(os.environ["TRAINER_CACHE"], "hub"))
