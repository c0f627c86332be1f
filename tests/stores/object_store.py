"""A real S3 server on this machine, behind a proxy that can delay and drop requests."""

import json
import os
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests.support import ROOT, eventually, python

KEYS = {"key": "made-up-key", "secret": "made-up-secret"}


def install_seaweedfs():
    folder = ROOT / ".peers/seaweedfs"
    if not (folder / "bin/weed").exists():
        python("-m", "tests.conda", folder, "seaweedfs=4.18", timeout=900)
    return folder / "bin/weed"


def options_for(port):
    return {
        **KEYS,
        "endpoint_url": f"http://127.0.0.1:{port}",
        "config_kwargs": {"region_name": "us-east-1"},
    }


def free_ports():
    with ExitStack() as probes:
        return [
            probes.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for _ in range(8)
        ]


@contextmanager
def s3_server(folder: Path, ports=None):
    """Yields the port of a server that has the bucket `data`, and then kills it."""
    import s3fs

    ports = ports or free_ports()
    restarted = (folder / "s3.json").exists()
    names = [
        f"-{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    credentials = [{"accessKey": KEYS["key"], "secretKey": KEYS["secret"]}]
    identity = {
        "name": "tests",
        "credentials": credentials,
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [
        install_seaweedfs(),
        "server",
        f"-dir={folder}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
    ]
    command += [
        "-s3",
        f"-s3.config={folder}/s3.json",
        "-s3.port.iceberg=0",
        "-master.telemetry=false",
    ]
    command += [
        "-master.volumeSizeLimitMB=256",
        "-volume.max=32",
        "-volume.minFreeSpace=0",
        "-master.raftHashicorp",
        "-master.electionTimeout=100ms",
        "-master.heartbeatInterval=50ms",
    ]
    command += [f"{name}={port}" for name, port in zip(names, ports)]
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    os.environ["WEED_MASTER_VOLUME_GROWTH_COPY_1"] = "1"  # each further volume is waited for
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server,
    ):
        try:
            store = s3fs.S3FileSystem(**options_for(ports[0]))

            def ready():
                assert server.poll() is None, (folder / "log").read_text()[-2000:]
                with suppress(Exception):
                    socket.create_connection(("127.0.0.1", ports[0])).close()
                    store.makedirs("data", exist_ok=True)
                    if not restarted:  # or a write would wait 15 s
                        store.pipe_file("data/_ready", b"1")
                    return store.cat_file("data/_ready") == b"1"

            eventually(ready, 120)
            yield ports[0]
        finally:
            server.kill()


class Proxy:
    """Passes connections on to a port of this machine."""

    def __init__(self, port, delay=0.0):
        self.target, self.delay, self.connections = port, delay, 0
        self.gone, self.drop_every, self.sent = False, 0, 0  # the last two count bytes
        self.listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.port = self.listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                self.connections += 1
                server = socket.create_connection(("127.0.0.1", self.target))
                for ends in ((client, server, True), (server, client, False)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink, is_request):
        with source, suppress(OSError):
            while (data := source.recv(1 << 18)) and not self.gone:
                if is_request:
                    time.sleep(self.delay)
                else:
                    before, self.sent = self.sent, self.sent + len(data)
                    if (
                        self.drop_every
                        and before // self.drop_every != self.sent // self.drop_every
                    ):
                        sink.sendall(data[: len(data) // 2])
                        break
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.gone = True
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()
