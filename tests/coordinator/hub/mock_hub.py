"""A hub on the loopback interface, with one repository and faults that tests can switch on."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

DATA = Path(__file__).resolve().parents[2] / "data"
REPOSITORY = "owner/model"
PAGE_ENTRIES = 3


def describe(name, data):
    entry = {"type": "file", "path": name, "size": len(data)}
    entry["oid"] = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    if name.endswith((".gguf", ".safetensors")):
        entry["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data)}
    return entry


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commit = "a" * 40
        self.files = {}
        self.describe = describe
        self.storage = None  # Another MockHub, to which downloads are redirected.
        self.token = None
        self.most_bytes = None  # The connection breaks after this much of a file.
        self.honours_ranges = True
        self.needs_ranges = False
        self.rate_limits = {}  # By a part of the path, the headers of each 429 to come.
        self.downloads = []  # Names and offsets, of requests for all the rest of a file.
        self.parts = []  # Names and sizes, of requests for a part.
        self.authorizations = set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up when they cancel."""


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, status, body=b"", headers=None, most_bytes=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:most_bytes])

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        hub.authorizations.add(self.headers["Authorization"])
        files = f"/{REPOSITORY}/resolve/{hub.commit}/"
        limits = [left for part, left in hub.rate_limits.items() if part in url.path and left]
        if limits:
            self.reply(429, b"Slow down", limits[0].pop(0))
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.reply(401)
        elif url.path == f"/api/models/{REPOSITORY}/revision/main":
            self.reply(200, json.dumps({"sha": hub.commit}).encode())
        elif url.path == f"/api/models/{REPOSITORY}/tree/{hub.commit}":
            self.send_page(url.path, int(parse_qs(url.query).get("cursor", [0])[0]))
        elif not url.path.startswith(files):
            self.reply(404)
        elif hub.needs_ranges and "Range" not in self.headers:
            self.reply(400)
        elif hub.storage:
            self.reply(302, b"Found", {"Location": hub.storage.url + self.path})
        else:
            self.send_file(unquote(url.path.removeprefix(files)))

    def send_page(self, path, start):
        entries = [self.server.describe(*file) for file in self.server.files.items()]
        end = start + PAGE_ENTRIES
        link = {"Link": f'<{self.server.url}{path}?cursor={end}>; rel="next"'}
        self.reply(200, json.dumps(entries[start:end]).encode(), link if entries[end:] else {})

    def send_file(self, name):
        hub, data = self.server, self.server.files[name]
        first, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")
        is_part = hub.honours_ranges and "Range" in self.headers
        begin = int(first) if is_part else 0
        end = min(int(last) + 1, len(data)) if is_part and last else len(data)
        if last:
            hub.parts.append((name, end - begin))
        else:
            hub.downloads.append((name, begin))
        headers = {"Content-Range": f"bytes {begin}-{end - 1}/{len(data)}"} if is_part else {}
        self.reply(206 if is_part else 200, data[begin:end], headers, hub.most_bytes)
