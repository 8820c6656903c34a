"""A stand-in for as much of Azure Blob Storage and Google Cloud Storage as writing one object needs.

It prints its port, keeps objects in the folder `objects`, and ends when its input is closed. If the file
`rival` exists, another writer stores that as the object just before the next request that would replace it.
If the folder `acls` exists, the bucket has no uniform access, and each object's grants are in a file there.
If the file `no_acl_reads` exists, the caller may read none of them.
"""

import base64
import hashlib
import hmac
import re
import sys
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

OBJECTS = Path("objects")
RIVAL = Path("rival")
ACLS = Path("acls")
PREDEFINED_GRANTS = {"default": "team:READ", "private": "", "public-read": "all:READ"}
AZURE_ACCOUNT = "lab"
AZURE_KEY = b"key"
SIGNED_HEADERS = (
    "content-encoding content-language content-length content-md5 content-type date "
    "if-modified-since if-match if-none-match if-unmodified-since range"
).split()
parts: dict[str, bytes] = {}


def version(path: Path) -> str:
    return str(zlib.crc32(path.read_bytes())) if path.exists() else "0"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, format: str, *args: object) -> None:
        pass

    def answer(self, status: int, body: bytes = b"", path: Path | None = None) -> None:
        self.send_response(status)
        self.send_header("content-length", str(len(body)))
        self.send_header("last-modified", "Mon, 01 Jan 2024 00:00:00 GMT")
        self.send_header("etag", f'"{version(path) if path else 1}"')
        self.send_header("x-goog-generation", version(path) if path else "1")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def has_valid_signature(self, query: dict[str, str]) -> bool:
        """Follows "Authorize with Shared Key" in Azure's manual."""
        given = self.headers["authorization"]
        if not given.startswith("SharedKey "):
            return given == "Bearer key"
        headers = {name.lower(): value for name, value in self.headers.items()}
        if headers.get("content-length") == "0":
            del headers["content-length"]
        lines = [self.command, *(headers.get(name, "") for name in SIGNED_HEADERS)]
        lines += [f"{name}:{value}" for name, value in sorted(headers.items()) if name.startswith("x-ms-")]
        lines.append(f"/{AZURE_ACCOUNT}{urlsplit(self.path).path}")
        lines += [f"{name}:{value}" for name, value in sorted(query.items())]
        signature = hmac.digest(AZURE_KEY, "\n".join(lines).encode(), hashlib.sha256)
        return given == f"SharedKey {AZURE_ACCOUNT}:{base64.b64encode(signature).decode()}"

    def store(self, path: Path, content: bytes, *, has_conditions: bool, body: bytes = b"") -> None:
        if RIVAL.exists() and not path.name.startswith("."):
            RIVAL.replace(path)
        conditions = [
            self.headers.get("if-match") in (None, f'"{version(path)}"'),
            self.headers.get("if-none-match") is None or not path.exists(),
            self.headers.get("x-goog-if-generation-match") in (None, version(path)),
        ]
        if has_conditions and not all(conditions):
            self.answer(412)
            return
        path.write_bytes(content)
        if ACLS.exists():
            grants = PREDEFINED_GRANTS[self.headers.get("x-goog-acl", "default")]
            (ACLS / path.name).write_text(f"writer:FULL_CONTROL {grants}".strip())
        self.answer(200, body, path)

    def show_acl(self, path: Path) -> None:
        """The first grant is the owner's. An empty file stands for an ACL that the caller may not read."""
        if not ACLS.exists():
            self.answer(400)
            return
        grants = [grant.split(":") for grant in (ACLS / path.name).read_text().split()]
        if not grants or Path("no_acl_reads").exists():
            self.answer(403)
            return
        acl = f"<Owner><ID>{grants[0][0]}</ID></Owner><Entries>"
        for name, permission in grants:
            scope = f'<Scope type="UserById"><ID>{name}</ID><Name>{path.name}</Name></Scope>'
            if name == "all":
                scope = '<Scope type="AllUsers"/>'
            acl += f"<Entry>{scope}<Permission>{permission}</Permission></Entry>"
        self.answer(200, f"<AccessControlList>{acl}</Entries></AccessControlList>".encode())

    def serve(self) -> None:
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        path = OBJECTS / Path(unquote(url.path)).name
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if not self.has_valid_signature(query):
            self.answer(403)
        elif "acl" in query:
            self.show_acl(path)
        elif self.command in ("GET", "HEAD"):
            self.answer(200, path.read_bytes(), path) if path.exists() else self.answer(404)
        elif self.command == "DELETE":
            if "uploadId" not in query:
                path.unlink(missing_ok=True)
            self.answer(204)
        elif "uploads" in query:
            self.answer(
                200, b"<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>"
            )
        elif part := query.get("blockid") or query.get("partNumber"):
            parts[part] = body
            self.answer(200)
        elif source := self.headers.get("x-goog-copy-source"):
            self.store(path, (OBJECTS / Path(unquote(source)).name).read_bytes(), has_conditions=True)
        elif not query:
            self.store(path, body, has_conditions=True)
        else:
            content = b"".join(
                parts[name] for name in re.findall("<(?:Uncommitted|PartNumber)>(.*?)<", body.decode())
            )
            done = b"<CompleteMultipartUploadResult><ETag>1</ETag></CompleteMultipartUploadResult>"
            # Google takes no condition on joining parts.
            self.store(path, content, has_conditions="uploadId" not in query, body=done)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve


OBJECTS.mkdir()
server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(server.server_port, flush=True)
sys.stdin.read()
