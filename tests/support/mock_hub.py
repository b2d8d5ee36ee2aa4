"""A stand-in for the Hugging Face hub on loopback, with one model or data set whose main branch can move."""

import contextlib
import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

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
        self.files[commit] = {
            str(path.relative_to(folder)): path.read_bytes()
            for path in Path(folder).rglob("*")
            if path.is_file()
        }
        self.branches[branch] = commit
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = unquote(urlsplit(self.path).path)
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
        inner = "/".join(file)
        missing = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        if action == "resolve":
            if inner not in files:
                return self._reply(404, headers=missing)
            return self._reply(200, files[inner], {"X-Repo-Commit": commit, "ETag": _id_of(files[inner])})
        if action == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            answer = [entry for entry in _list_entries(files) if entry["path"] in asked]
        elif action == "tree":
            is_deep = "recursive=true" in self.path.lower()
            within = [entry for entry in _list_entries(files) if Path(inner) in Path(entry["path"]).parents]
            answer = [entry for entry in within if is_deep or Path(entry["path"]).parent == Path(inner)]
            if not answer:
                return self._reply(404, headers=missing)
        else:
            answer = {
                "id": MODEL,
                "sha": hub.listed_commit or commit,
                "siblings": [{"rfilename": name} for name in files],
            }
        return self._reply(200, json.dumps(answer).encode())

    do_HEAD = do_POST = do_GET

    def _reply(self, status, body=b"", headers=None):
        self.send_response_only(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


def _list_entries(files):
    folders = {str(folder) for name in files for folder in Path(name).parents[:-1]}
    return [{"type": "directory", "path": name, "oid": "0"} for name in sorted(folders)] + [
        {"type": "file", "path": name, "size": len(content), "oid": _id_of(content)}
        for name, content in files.items()
    ]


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
