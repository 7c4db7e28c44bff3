"""The XML API that S3 and Cloud Storage share, over a folder."""

import hashlib
import os
import re
import shutil
import uuid
from contextlib import suppress
from urllib.parse import parse_qsl, urlsplit
from xml.sax.saxutils import escape

from support.cloud.ledger import Refusal

SMALLEST_PART = 5 << 20
_STAMP = "2026-01-01T00:00:00.000Z"


def error_xml(refusal):
    return f"<Error><Code>{refusal.code}</Code><Message>{escape(refusal.message)}</Message></Error>"


class FolderBucket:
    def __init__(self, folder, region="eu-west-1"):
        # What its maker has asked for, in the words of its cloud's API.
        self.region, self.settings = region, {}
        self.folder, self.uploads = folder, folder.with_name(f"{folder.name}-uploads")
        for each in (folder, self.uploads):
            each.mkdir(parents=True, exist_ok=True)

    @property
    def names(self):
        return [str(p.relative_to(self.folder)) for p in self.folder.rglob("*") if p.is_file()]

    def answer(self, request, key):
        query = dict(parse_qsl(urlsplit(request.target).query, keep_blank_values=True))
        if "lifecycle" in query:
            self.settings["lifecycle"] = request.body.decode()
            return 200, ""
        if not key:
            return 200, self._listing(query) if query else "", {"x-amz-bucket-region": self.region}
        if "uploads" in query:
            (self.uploads / (id := f"{uuid.uuid4().hex}+=")).mkdir()
            return 200, f"<Result><UploadId>{id}</UploadId></Result>"
        if "uploadId" in query:
            return self._in_upload(request, key, self.uploads / query["uploadId"], query)
        if request.method == "PUT":
            self._write(key, [request.body], is_exclusive=bool(request.headers["if-none-match"]))
            return 200, "", {"etag": '"1"'}
        if request.method == "DELETE":
            with suppress(FileNotFoundError, IsADirectoryError):
                (self.folder / key).unlink()
            return 204, ""
        return self._read(request, key)

    def _read(self, request, key):
        try:
            with (self.folder / key).open("rb") as file:
                size, version = (status := os.fstat(file.fileno())).st_size, status.st_mtime_ns
                about = {"etag": f'"e{version}"', "x-goog-generation": version}
                about["last-modified"] = "Thu, 01 Jan 2026 00:00:00 GMT"
                if request.method == "HEAD":
                    return 200, "", about | {"content-length": size}
                if not request.headers["range"]:
                    return 200, file.read(), about
                first, last = request.headers["range"].removeprefix("bytes=").split("-")
                if int(first) >= size:
                    raise Refusal(416, "InvalidRange")
                first, last = int(first), min(int(last or size), size - 1)
                part = os.pread(file.fileno(), last - first + 1, first)
                return 206, part, about | {"content-range": f"bytes {first}-{last}/{size}"}
        except OSError:
            raise Refusal(404, "NoSuchKey") from None

    def _in_upload(self, request, key, upload, query):
        if not upload.is_dir():
            raise Refusal(404, "NoSuchUpload")
        if request.method == "PUT":
            etag = hashlib.md5(f"{query['partNumber']}{len(request.body)}".encode()).hexdigest()
            (upload / f"{query['partNumber']}-{etag}").write_bytes(request.body)
            return 200, "", {"etag": f'"{etag}"'}
        if request.method == "POST":
            listed = re.findall(r"<Part>(.*?)</Part>", request.body.decode())
            named = [(re.search(r"Number>(\d+)", p)[1], re.search(r"\w{32}", p)[0]) for p in listed]
            parts = [upload / "-".join(each) for each in named]
            if any(part.stat().st_size < SMALLEST_PART for part in parts[:-1]):
                raise Refusal(400, "EntityTooSmall")
            self._write(key, (part.read_bytes() for part in parts))
        shutil.rmtree(upload)
        return 200, "<Result><ETag>1</ETag></Result>"

    def _write(self, key, pieces, is_exclusive=False):
        with (scratch := self.uploads / uuid.uuid4().hex).open("wb") as file:
            file.writelines(pieces)
        (self.folder / key).parent.mkdir(parents=True, exist_ok=True)
        try:
            (os.link if is_exclusive else os.replace)(scratch, self.folder / key)
        except FileExistsError:
            raise Refusal(412, "PreconditionFailed") from None
        finally:
            scratch.unlink(missing_ok=True)

    def _listing(self, query):
        prefix, entries = query.get("prefix", ""), set()
        for parent, _, files in os.walk(self.folder / prefix.rpartition("/")[0]):
            for key in (os.path.relpath(f"{parent}/{file}", self.folder) for file in files):
                inner, is_deeper, _ = key.removeprefix(prefix).partition("/")
                if key.startswith(prefix) and query.get("delimiter") and is_deeper:
                    folder = f"<Prefix>{escape(prefix + inner)}/</Prefix>"
                    entries.add(f"<CommonPrefixes>{folder}</CommonPrefixes>")
                elif key.startswith(prefix):
                    with suppress(FileNotFoundError):
                        status = (self.folder / key).stat()
                        about = (
                            f"<Size>{status.st_size}</Size><LastModified>{_STAMP}</LastModified>"
                        )
                        about += f'<ETag>"e{status.st_mtime_ns}"</ETag>'
                        entries.add(f"<Contents><Key>{escape(key)}</Key>{about}</Contents>")
        return f"<Result><KeyCount>{len(entries)}</KeyCount>{''.join(sorted(entries))}</Result>"
