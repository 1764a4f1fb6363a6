"""A stand-in for S3 on loopback, which waits before each answer as a distant bucket would.

Usage: slow_bucket.py FOLDER SECONDS

It prints its port, and then serves the files of FOLDER under any bucket's name. It can only list them, and
read them by range.
"""

import re
import sys
import time
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

# S3 lists at most this many objects in one answer.
PAGE_OBJECTS = 1000


class Bucket(ThreadingHTTPServer):
    # With the default of 5, the kernel would make most of a burst of connections wait for a second.
    request_queue_size = 1024

    def __init__(self, folder: Path, delay_seconds: float) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects = {f"{folder.name}/{file.name}": file.read_bytes() for file in sorted(folder.iterdir())}
        self.delay_seconds = delay_seconds

    def handle_error(self, request: object, client_address: object) -> None:
        """A loader that is dropped after its first batch cancels its requests, which is no error."""
        if not isinstance(sys.exception(), ConnectionError):
            traceback.print_exc()

    def listing(self, prefix: str, start: int) -> bytes:
        keys = [key for key in self.objects if key.startswith(prefix)]
        end = start + PAGE_OBJECTS
        entries = [
            f"<Contents><Key>{key}</Key><Size>{len(self.objects[key])}</Size><ETag>1</ETag>"
            "<LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"
            for key in keys[start:end]
        ]
        more = f"<NextContinuationToken>{end}</NextContinuationToken>" if end < len(keys) else ""
        return f"<ListBucketResult>{''.join(entries)}{more}</ListBucketResult>".encode()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Bucket

    def answer(self) -> tuple[int, dict[str, str], bytes]:
        url = urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        if "list-type" in query:
            return 200, {}, self.server.listing(query["prefix"], int(query.get("continuation-token", 0)))
        if (content := self.server.objects.get(url.path.split("/", 2)[2])) is None:
            return 404, {}, b""
        headers = {"ETag": "1", "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return 200, headers, content
        first, last = map(int, wanted.groups())
        return (
            206,
            headers | {"Content-Range": f"bytes {first}-{last}/{len(content)}"},
            content[first : last + 1],
        )

    def do_GET(self) -> None:
        time.sleep(self.server.delay_seconds)
        status, headers, body = self.answer()
        self.send_response_only(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


if __name__ == "__main__":
    bucket = Bucket(Path(sys.argv[1]), float(sys.argv[2]))
    print(bucket.server_port, flush=True)
    bucket.serve_forever()
