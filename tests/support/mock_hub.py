"""Enough of the Hugging Face hub, on loopback, to download a folder from and to push one to."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

COMMIT = "c0ffee" * 6 + "c0de"


class Handler(BaseHTTPRequestHandler):
    """Serves `server.folder` as acme/open and as acme/gated, whose files are refused."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.requests.append((self.command, path, self.headers))
        if status := self.server.trouble(self):
            return None if status == "hang up" else self.reply(status)
        if path.startswith("/files/"):
            return self.send_file(path.removeprefix("/files/"))
        listed = path.startswith("/api/models/")
        _, repository, *rest = path.removeprefix("/api/models").strip("/").split("/")
        if repository not in ("open", "gated"):
            self.reply(401, error="RepoNotFound")
        elif len(rest) > 1 and rest[1] not in ("main", COMMIT):
            self.reply(404, error="RevisionNotFound")
        elif listed and rest[:1] == ["tree"]:
            self.reply(
                200, [{"type": "file", "path": "model-00001-of-00009.safetensors", "size": 1, "oid": "0"}]
            )
        elif listed:
            files = [{"rfilename": file.name} for file in self.server.folder.iterdir()]
            self.reply(200, {"id": f"acme/{repository}", "sha": COMMIT, "siblings": files})
        elif repository == "gated":
            self.reply(401, error="GatedRepo")
        elif self.server.redirects and rest[2].endswith(".safetensors"):
            link = f"http://localhost:{self.server.server_port}/files/{rest[2]}"
            self.reply(302, Location=link, **{"X-Linked-Size": (self.server.folder / rest[2]).stat().st_size})
        else:
            self.send_file(rest[2])
        return None

    def send_file(self, name):
        self.server.downloads.add(name)
        content, wanted = (self.server.folder / name).read_bytes(), self.headers["Range"]
        if wanted := self.server.serves_ranges and wanted:
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            content = content[first : last + 1]
        if self.command == "GET":
            self.server.sent.append((name, len(content)))
        self.reply(206 if wanted else 200, content)

    do_HEAD = do_GET

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.posts[self.path.partition("?")[0]] = [json.loads(line) for line in body.splitlines()]
        if "gated" in self.path:
            self.reply(401)
        elif "preupload" in self.path:
            files = json.loads(body)["files"]
            self.reply(
                200, {"files": [one | {"uploadMode": "regular", "shouldIgnore": False} for one in files]}
            )
        else:
            url = f"{constants.ENDPOINT}/acme/{'gated' if b'gated' in body[:60] else 'open'}"
            self.reply(200, {"url": url, "commitUrl": f"{url}/commit/{COMMIT}", "commitOid": COMMIT})

    def reply(self, status, content=b"", error="", **extra):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        headers = {"X-Repo-Commit": COMMIT, "X-Error-Code": error, "ETag": hashlib.sha1(body).hexdigest()}
        for name, value in (headers | extra | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command != "HEAD" else b"")

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def mock_hub(monkeypatch, folder, cache):
    """Points the client at the mock, with no token. After the block, that address refuses connections."""
    server = Server(("127.0.0.1", 0), Handler)
    server.folder, server.downloads, server.posts = folder, set(), {}
    server.requests, server.sent, server.redirects, server.serves_ranges = [], [], False, True
    server.trouble = lambda request: None  # or the status to answer a request with, or "hang up"
    url = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
