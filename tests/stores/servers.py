"""Loopback servers that speak enough of the Hub's and of GCS's protocols for their real clients."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def start(self):
        self.files, self.generations, self.metadata = {}, {}, {}
        self.log, self.faults = [], []  # each fault is (a pattern of requests, a status or "drop")
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def put(self, name, data):
        self.files[name] = data
        self.generations[name] = self.generations.get(name, 0) + 1

    def count(self, pattern):
        return sum(bool(re.search(pattern, request)) for request in self.log)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def send_range(self, data, **headers):
        if not self.headers["Range"]:
            return self.reply(200, data, **headers)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        part = f"bytes {first}-{last}/{len(data)}"
        self.reply(206, data[first : last + 1], Content_Range=part, **headers)

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        request = f"{self.command} {unquote(self.path)}"
        self.server.log.append(request)
        for fault in self.server.faults:
            if re.search(fault[0], request):
                if fault[1] != "drop":
                    return self.reply(fault[1], {"error": {"message": "made up"}})
                return self.server.faults.remove(fault)
        url = urlsplit(self.path)
        self.answer(unquote(url.path), {k: v[0] for k, v in parse_qs(url.query).items()})

    do_POST = do_GET


class Hub(Handler):
    """The dataset repository `org/data`. Parquet files lie in its large-file store."""

    def entry(self, name):
        if name not in self.server.files:
            return {"type": "directory", "path": name, "oid": "0" * 40}
        data = self.server.files[name]
        entry = {
            "type": "file",
            "path": name,
            "size": len(data),
            "oid": hashlib.sha1(data).hexdigest(),
        }
        if name.endswith(".parquet"):
            oid = hashlib.sha256(data).hexdigest()
            entry["lfs"] = {"oid": oid, "size": len(data), "pointerSize": 130}
        return entry

    def answer(self, path, query):
        files = self.server.files
        if path.startswith("/cdn/"):
            return self.send_range(files[path[5:]], ETag='"' + "f" * 64 + '"')
        if found := re.fullmatch("/datasets/org/data/resolve/main/(.*)", path):
            entry = self.entry(found[1])
            if "lfs" in entry:
                tag = f'"{entry["lfs"]["oid"]}"'
                return self.reply(302, Location=f"/cdn/{found[1]}", X_Linked_Etag=tag)
            return self.send_range(files[found[1]], ETag=f'W/"{entry["oid"]}"')
        if found := re.fullmatch("/api/datasets/org/data/tree/main/?(.*)", path):
            start = f"{found[1]}/".lstrip("/")
            depth = None if query.get("recursive", "").lower() == "true" else 1
            inside = [name[len(start) :].split("/") for name in files if name.startswith(start)]
            if not inside:
                return self.reply(404, X_Error_Code="EntryNotFound")
            names = {"/".join(p[: n + 1]) for p in inside for n in range(len(p))[:depth]}
            return self.reply(200, [self.entry(start + name) for name in sorted(names)])
        if re.fullmatch("/api/datasets/org/data(/revision/main)?", path):
            return self.reply(200, {"id": "org/data", "sha": "1" * 40})
        self.reply(404, X_Error_Code="RepoNotFound")


class GCS(Handler):
    """The bucket `b`, which honours generations."""

    def entry(self, name):
        server = self.server
        sizes = {"size": str(len(server.files[name])), "generation": str(server.generations[name])}
        return {"name": name, "bucket": "b", "etag": "a", **sizes, **server.metadata.get(name, {})}

    def answer(self, path, query):
        name, files = path.partition("/o/")[2], self.server.files
        if path.rstrip("/").endswith("/b/b/o") and self.command == "GET":
            prefix, items, folders = query.get("prefix", ""), [], set()
            for each in sorted(name for name in files if name.startswith(prefix)):
                head, slash, _ = each[len(prefix) :].partition("/")
                if slash and query.get("delimiter"):
                    folders.add(f"{prefix}{head}/")
                else:
                    items.append(self.entry(each))
            return self.reply(200, {"items": items, "prefixes": sorted(folders)})
        if name not in files:
            return self.reply(404)
        if query.get("generation") not in (None, self.entry(name)["generation"]):
            return self.reply(404)
        if path.startswith("/download"):
            return self.send_range(files[name])
        self.reply(200, self.entry(name))


@contextmanager
def serving(handler):
    with Server(("127.0.0.1", 0), handler) as server:
        server.start()
        try:
            yield server
        finally:
            server.shutdown()
