"""A bucket in a dict, for what SeaweedFS will not do: odd keys, regions, narrow roles, and Google's habits.

It speaks as much of S3's API as colfeed uses, which is also Google's XML API.
"""

import gzip
import hashlib
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from servers import in_ranges

NAME = "box"
PAGE = 7


def xml(root, *children):
    return 200, {}, f"<{root}>{''.join(children)}</{root}>".encode()


def tag(name, text):
    return f"<{name}>{escape(str(text), {chr(13): '&#xD;'})}</{name}>"


@dataclass
class Store:
    objects: dict = field(default_factory=dict)
    # The keys whose content is stored with `Content-Encoding: gzip`.
    encoded: set = field(default_factory=set)
    region: str = "us-east-1"
    allowed: tuple = ("read", "list")
    is_google: bool = False
    listed: list = field(default_factory=list)
    parts: dict = field(default_factory=dict)

    def etag(self, key):
        return f'"{hashlib.md5(self.objects[key]).hexdigest()}"'

    def __call__(self, request):
        url = urlsplit(request.path)
        key, query = unquote(url.path)[len(NAME) + 2 :], dict(parse_qsl(url.query, keep_blank_values=True))
        if request.command == "HEAD" and not key:
            return 403, {"x-amz-bucket-region": self.region}, b""
        if not self.is_google and f"/{self.region}/s3/" not in request.headers["Authorization"]:
            return 301, {"x-amz-bucket-region": self.region}, b""
        if "list-type" in query:
            return self.list(query) if "list" in self.allowed else (403, {}, b"")
        return (
            self.read(request, key) if request.command in ("GET", "HEAD") else self.write(request, key, query)
        )

    def list(self, query):
        prefix, names = query.get("prefix", ""), set()
        for key in (key for key in self.objects if key.startswith(prefix)):
            inner, slash, _ = key[len(prefix) :].partition("/")
            names.add((prefix + inner + slash, True) if slash and "delimiter" in query else (key, False))
        start, size = int(query.get("continuation-token", 0)), int(query.get("max-keys", PAGE))
        entries = []
        for name, is_folder in sorted(names)[start : start + size]:
            self.listed.append(name)
            if is_folder:
                entries.append(f"<CommonPrefixes>{tag('Prefix', name)}</CommonPrefixes>")
                continue
            facts = tag("Size", len(self.objects[name])) + tag("ETag", self.etag(name))
            facts += tag("LastModified", "2020-01-01T00:00:00Z")
            entries.append(f"<Contents>{tag('Key', name)}{facts}</Contents>")
        more = tag("NextContinuationToken", start + size) if start + size < len(names) else ""
        return xml("ListBucketResult", *sorted(entries), more)

    def read(self, request, key):
        if key not in self.objects or "read" not in self.allowed:
            return 404 if {"read", "list"} <= set(self.allowed) else 403, {}, b""
        content = self.objects[key]
        facts = {"Last-Modified": "Wed, 01 Jan 2020 00:00:00 GMT", "ETag": self.etag(key)}
        if key in self.encoded:
            if self.is_google and "gzip" not in request.headers.get("Accept-Encoding", ""):
                return 200, facts, [gzip.decompress(content)]
            facts["Content-Encoding"] = "gzip"
        if request.command == "HEAD":
            return 200, facts | {"Content-Length": len(content)}, b""
        status, headers, body = in_ranges(request, content)
        return status, headers | facts, body

    def write(self, request, key, query):
        if "uploads" in query:
            self.parts = {}
            return xml("InitiateMultipartUploadResult", tag("UploadId", 1))
        if "partNumber" in query:
            self.parts[int(query["partNumber"])] = request.body
            return 200, {"ETag": '"1"'}, b""
        if request.command == "DELETE":
            return 204, {}, b""
        if key in self.objects and request.headers.get("If-None-Match") == "*":
            return 412, {}, b""
        self.objects[key] = b"".join(part for _, part in sorted(self.parts.items()))
        _, _, body = xml("CompleteMultipartUploadResult", tag("ETag", self.etag(key)))
        return 200, {"ETag": self.etag(key)}, body
