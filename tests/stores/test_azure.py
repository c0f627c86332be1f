"""The real adlfs, against a loopback server that speaks enough of Azure's blob API."""

import base64
import hashlib
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

import jax_dataloader as jdl
from tests.support import whole

DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


def tag_of(data):
    return f"0x{hashlib.sha256(data).hexdigest()[:15].upper()}"


def listed(name, data):
    return (
        f"<Blob><Name>{name}</Name><Properties><Last-Modified>{DATE}</Last-Modified>"
        f"<Etag>{tag_of(data)}</Etag><Content-Length>{len(data)}</Content-Length>"
        "<BlobType>BlockBlob</BlobType></Properties></Blob>"
    )


class Blobs(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def listing(self, prefix, by_folder):
        entries = set()
        for name, data in self.server.blobs.items():
            folder, slash, _ = name[len(prefix) :].partition("/")
            if name.startswith(prefix) and slash and by_folder:
                entries.add(f"<BlobPrefix><Name>{prefix}{folder}/</Name></BlobPrefix>")
            elif name.startswith(prefix):
                entries.add(listed(name, data))
        text = (
            f'<EnumerationResults ContainerName="box"><Prefix>{prefix}</Prefix>'
            f"<Blobs>{''.join(sorted(entries))}</Blobs><NextMarker/></EnumerationResults>"
        )
        self.reply(200, text.encode(), {"Content-Type": "application/xml"})

    def do_GET(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        if query.get("comp") == "list":
            return self.listing(query.get("prefix", ""), "delimiter" in query)
        data = self.server.blobs.get(unquote(url.path).removeprefix("/account/box/"))
        if data is None:
            return self.reply(404, headers={"x-ms-error-code": "BlobNotFound"})
        headers = {
            "ETag": f'"{tag_of(data)}"',
            "Last-Modified": DATE,
            "x-ms-blob-type": "BlockBlob",
        }
        if not (span := re.findall(r"\d+", self.headers.get("x-ms-range", ""))):
            return self.reply(200, data, headers)
        start, last = int(span[0]), min(int(span[1]), len(data) - 1)
        headers["Content-Range"] = f"bytes {start}-{last}/{len(data)}"
        self.reply(206, data[start : last + 1], headers)

    do_HEAD = do_GET


@pytest.fixture
def azure():
    """The blobs, and the options that reach them."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Blobs) as server:
        server.blobs = {"d/a.jsonl": b"1\n2\n", "d/e/b.jsonl": b"3\n"}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        key = base64.b64encode(b"made up").decode()
        endpoint = f"http://127.0.0.1:{server.server_port}/account"
        settings = f"AccountName=account;AccountKey={key};BlobEndpoint={endpoint}"
        yield server.blobs, {"connection_string": settings}
        server.shutdown()


@pytest.mark.parametrize("paths", ["az://box/d", "az://box/d/**/*.jsonl"])
@pytest.mark.parametrize("count", [True, False])
def test_a_replaced_file_is_an_error(azure, paths, count):
    blobs, options = azure

    def build():
        return jdl.FileDataset(paths, storage_options=options, count=count, retry_for=0)

    dataset = build()
    assert whole(dataset).tolist() == [1, 2, 3]
    blobs["d/a.jsonl"] = b"7\n8\n"
    with pytest.raises(ValueError, match="a.jsonl: it has changed.*Build the dataset again"):
        whole(dataset)
    assert whole(build()).tolist() == [7, 8, 3]
