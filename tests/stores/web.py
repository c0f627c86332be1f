"""A web server on this machine that serves a folder, with the quirks and faults of real ones."""

import gzip
import os
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    request_queue_size = 256
    sizes, ranges, dates, gzips = True, True, True, False
    busy_until, cuts, forbidden = 0, 0, False  # 503 until a time; bodies still to cut; 403
    sent, delay = 0, 0

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_port}"


class Handler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        server, path = self.server, self.translate_path(self.path)
        if server.forbidden or time.monotonic() < server.busy_until:
            return self.send_error(403 if server.forbidden else 503)
        if not os.path.isfile(path):
            return super().do_GET() if self.command == "GET" else super().do_HEAD()
        time.sleep(server.delay)
        with open(path, "rb") as file:
            body = file.read()
        if zipped := server.gzips and "gzip" in self.headers.get("Accept-Encoding", ""):
            body = gzip.compress(body)
        if ranged := server.ranges and self.headers["Range"]:
            first, last = map(int, ranged.removeprefix("bytes=").split("-"))
            body = body[first : last + 1]
        self.send_response(206 if ranged else 200)
        for name, value, wanted in (
            ("Content-Length", len(body), server.sizes),
            ("Content-Encoding", "gzip", zipped),
            ("Last-Modified", self.date_time_string(os.path.getmtime(path)), server.dates),
        ):
            if wanted:
                self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            if ranged and server.cuts > 0:
                server.cuts, body = server.cuts - 1, body[: len(body) // 2]
            server.sent += len(body) if ranged else 0
            with suppress(ConnectionError):
                self.wfile.write(body)

    do_HEAD = do_GET


@contextmanager
def web_server(folder, **settings):
    with Server(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        vars(server).update(settings)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
