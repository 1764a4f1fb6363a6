"""An S3 server, a web server and a faulty proxy, all on loopback."""

import http.client
import itertools
import json
import os
import re
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.fs
import pytest
from support import free_ports, running, wait_for

KEY, SECRET = "test-key", "test-secret"
PUBLIC = "open-to-all"
NAMES = (f"bucket{number}" for number in itertools.count())


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    weed = os.environ.get("COLFEED_TEST_WEED") or pytest.skip("COLFEED_TEST_WEED names no seaweedfs")
    folder = tmp_path_factory.mktemp("s3")
    keys = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    anyone = {"name": "anonymous", "actions": [f"{action}:{PUBLIC}" for action in ("Read", "Write", "List")]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity, anyone]}))
    names = [
        f"{service}.port{kind}" for service in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    flags = {
        "ip": "127.0.0.1",
        "dir": folder,
        "s3.config": folder / "s3.json",
        "s3.port.iceberg": 0,
        "s3.localSocket": folder / "s3.sock",
        "filer.localSocket": folder / "filer.sock",
        "master.telemetry": "false",
        "master.electionTimeout": "1s",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 500,
        "volume.minFreeSpace": "1MiB",
    } | ports
    args = [weed, "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
    with running(*args, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:

        def is_up():
            assert server.poll() is None
            with suppress(OSError), socket.create_connection(("127.0.0.1", ports["s3.port"])):
                return True

        wait_for(is_up)
        yield ports["s3.port"]


def s3_variables(port):
    keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    return keys | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_REGION": "us-east-1"}


@dataclass
class Bucket:
    """Reached through pyarrow's client, which shares no code with ours."""

    name: str
    port: int
    files: pyarrow.fs.S3FileSystem

    @property
    def url(self):
        return f"s3://{self.name}"

    def put(self, key, content):
        with self.files.open_output_stream(f"{self.name}/{key}", compression=None) as out:
            out.write(content.encode() if isinstance(content, str) else content)

    def listing(self):
        found = self.files.get_file_info(pyarrow.fs.FileSelector(self.name, recursive=True))
        return sorted(info.path.removeprefix(f"{self.name}/") for info in found if info.is_file)


def use_s3_at(port, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in (s3_variables(port) | {"AWS_EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def bucket(s3_server, monkeypatch):
    use_s3_at(s3_server, monkeypatch)
    endpoint = {"endpoint_override": f"127.0.0.1:{s3_server}", "scheme": "http", "region": "us-east-1"}
    files = pa.fs.S3FileSystem(access_key=KEY, secret_key=SECRET, allow_bucket_creation=True, **endpoint)
    name = next(NAMES)
    files.create_dir(name)
    return Bucket(name, s3_server, files)


@contextmanager
def serving(answer):
    """`answer` gets each request, and returns its status, headers and body. Yields the port.

    The body is bytes, or else pieces of bytes, which are sent with no Content-Length.
    """

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = answer(self)
            with suppress(ConnectionError):
                self.send_response_only(status)
                is_whole = isinstance(body, bytes)
                for name, value in (({"Content-Length": len(body)} if is_whole else {}) | headers).items():
                    self.send_header(name, value)
                self.end_headers()
                for piece in [body] if is_whole else body:
                    self.wfile.write(piece)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = respond

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def forward(request, port):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request(request.command, request.path, request.body, dict(request.headers))
    reply = connection.getresponse()
    headers = {name: value for name, value in reply.getheaders() if name != "Transfer-Encoding"}
    return reply.status, headers, reply.read()


def in_ranges(request, content, etag='"1"'):
    if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))):
        return 200, {"ETag": etag}, content
    start, last = int(wanted[1]), min(int(wanted[2]), len(content) - 1)
    headers = {"ETag": etag, "Content-Range": f"bytes {start}-{last}/{len(content)}"}
    return 206, headers, content[start : last + 1]
