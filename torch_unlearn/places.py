"""Where things lie: paths on this machine, URLs of any fsspec file system, and the address of a ledger's server."""

import io
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import IO, Any, Self, cast
from urllib.parse import parse_qsl, quote, unquote, urlencode

from torch_unlearn.errors import StorageError, UnlearningError, require

PathLike = str | os.PathLike[str]

_URL = re.compile(r"([a-z][a-z0-9+.:-]*)://(.*)", re.IGNORECASE | re.DOTALL)
_SERVER = re.compile(r"postgres(ql)?(\+\w+)?://", re.IGNORECASE)
_NO_HOST, _VERSION = "@", "?versionId="
# The least that one request reads of a file.
_READ_AHEAD = 2**15


def is_remote(path: PathLike) -> bool:
    return bool(_URL.match(os.fspath(path)))


def is_server(path: PathLike) -> bool:
    return bool(_SERVER.match(os.fspath(path)))


def without_secrets(url: str) -> tuple[str, dict[str, str]]:
    """A URL without its passwords, and those by their names."""
    secrets = {}
    if found := re.fullmatch(r"([^/]+//[^:/]*):(.*)(@[^@]*)", url):
        url, secrets["password"] = found[1] + found[3], unquote(found[2])
    url, _, query = url.partition("?")
    options = dict(parse_qsl(query))
    secrets |= {name: options.pop(name) for name in list(options) if "password" in name.lower()}
    return url + "?" * bool(options) + urlencode(options, quote_via=quote), secrets


def as_path(text: PathLike) -> Path:
    """A path, or a `Remote` that serves as one."""
    if not (url := _URL.match(os.fspath(text))):
        return Path(text)
    scheme, rest = url[1].lower().replace("s3a", "s3"), url[2]
    if scheme in ("file", "local"):
        return Path(rest)
    if ":" in scheme or re.match(r"[^/]*:[^/]*@", rest):
        raise UnlearningError(
            f"A {scheme}:// URL with a password or a chain of file systems cannot be kept in the ledger. Give a plain "
            "URL, and the credentials in the environment or in fsspec's configuration."
        )
    return cast(Path, Remote("/", f"{scheme}:", _NO_HOST * rest.startswith("/") + rest))


def relative(path: Path, folder: Path) -> str:
    """The way from a folder to a path, or the path itself if there is none."""
    has_way = path.anchor == folder.anchor and not (is_remote(path) or is_remote(folder))
    return os.path.relpath(path, folder).replace(os.sep, "/") if has_way else str(path)


def joined(folder: Path, way: str) -> Path:
    """The inverse of `relative`."""
    if is_remote(way) and ":" not in way.partition("://")[0]:
        return as_path(way)
    if is_remote(folder):
        below = type(folder)(posixpath.normpath(posixpath.join(*folder.parts, way)))
        return Path(way) if Path(way).is_absolute() else below
    return Path(os.path.normpath(folder / way))


def is_old_version(path: Path) -> bool:
    """Whether a path is one of the earlier versions that a bucket keeps of a file."""
    return _VERSION in path.name and is_remote(path)


class Remote(PurePosixPath):
    """A URL with those methods of a `Path` that the library uses. Its parts are "/", the scheme, the host and so on."""

    def __str__(self) -> str:
        if not self.is_absolute() or len(self.parts) < 2:
            return posixpath.join("", *self.parts)
        return f"{self.parts[1]}//{'/'.join(self.parts[2:]).removeprefix(_NO_HOST)}"

    @property
    def is_s3(self) -> bool:
        return self.parts[1:2] == ("s3:",)

    @contextmanager
    def _reached(self) -> Iterator[tuple[Any, str]]:
        """The file system, with nothing cached, and its name for this path. Any failure but a missing file is named."""
        if len(self.parts) < 3 or is_server(self):
            raise FileNotFoundError(str(self))
        try:
            if self.is_s3:
                require("s3fs", "s3")
            options = {"version_aware": True} if _VERSION in self.name else {}
            system, name = require("fsspec", "s3").url_to_fs(str(self), **options)
            system.invalidate_cache()
            yield system, name
        except (FileNotFoundError, StorageError):
            raise
        except Exception as error:
            raise StorageError(
                f"{self} cannot be reached: {str(error).rstrip('.') or type(error).__name__}."
            ) from error

    def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Call a method of the file system for this path."""
        with self._reached() as (system, name):
            return getattr(system, method)(name, *arguments, **options)

    def _type(self) -> str | None:
        with suppress(FileNotFoundError):
            return str(self.call("info")["type"])
        return None

    def exists(self) -> bool:
        return self._type() is not None

    def is_file(self) -> bool:
        return self._type() == "file"

    def is_dir(self) -> bool:
        return self._type() == "directory"

    def is_symlink(self) -> bool:
        return False

    def resolve(self) -> Self:
        return self

    def stat(self) -> Any:
        info = self.call("info")
        time = info.get("LastModified") or info.get("mtime") or 0
        seconds = time.timestamp() if isinstance(time, datetime) else time
        return SimpleNamespace(st_size=info["size"], st_mtime=seconds, st_mtime_ns=seconds)

    def mkdir(self, **_: bool) -> None:
        # S3 has no folders, and would make a bucket of a mistyped name.
        if not self.is_s3:
            self.call("makedirs", exist_ok=True)

    def read_bytes(self) -> bytes:
        return bytes(self.call("cat_file"))

    def read_text(self, **how: str) -> str:
        return self.read_bytes().decode(**how)

    @contextmanager
    def open(self, mode: str) -> Iterator[IO[bytes]]:
        if mode == "rb":
            yield io.BufferedReader(_Ranges(self), _READ_AHEAD)
            return
        with self._reached() as (system, name), system.open(name, mode) as file:
            yield file

    def rglob(self, _: str) -> Iterator[Self]:
        """All files below this folder."""
        files, folders = self.listing()
        yield from (file for file in files if _VERSION not in file.name)
        yield from (file for folder in folders for file in folder.rglob("*"))

    def listing(self) -> tuple[dict[Self, int], set[Self]]:
        """A folder's files with their sizes, old versions among them, and its subfolders."""
        files, folders = {}, set()
        entries: list[Any] = []
        with suppress(FileNotFoundError):
            entries = self.call("ls", detail=True)
        # S3 lists the mark of an empty folder too.
        for entry in (entry for entry in entries if entry["type"] != "file" or not entry["name"].endswith("/")):
            if entry["type"] == "directory":
                folders.add(self / posixpath.basename(entry["name"].rstrip("/")))
            else:
                files[self / posixpath.basename(entry["name"])] = entry["size"]
        for page in self._pages_of_versions(self._key + "/" * bool(self._key)):
            folders |= {self / posixpath.basename(one["Prefix"][:-1]) for one in page.get("CommonPrefixes", ())}
            for one in (one for one in page.get("Versions", ()) if not one["IsLatest"]):
                files[self / f"{posixpath.basename(one['Key'])}{_VERSION}{one['VersionId']}"] = one["Size"]
        return files, folders - {self}

    @property
    def _key(self) -> str:
        return "/".join(self.parts[3:]).partition(_VERSION)[0]

    def _ask_s3(self, method: str, **arguments: Any) -> Any:
        try:
            with self._reached() as (system, _):
                return system.call_s3(method, Bucket=self.parts[2], **arguments)
        except FileNotFoundError as error:
            raise StorageError(f"{self} cannot be reached: its bucket is not there.") from error

    def _pages_of_versions(self, prefix: str) -> Iterator[dict[str, Any]]:
        has_more, start = self.is_s3 and "Status" in self._ask_s3("get_bucket_versioning"), dict[str, str]()
        while has_more:
            yield (page := self._ask_s3("list_object_versions", Prefix=prefix, Delimiter="/", **start))
            start = {name: page[f"Next{name}"] for name in ("KeyMarker", "VersionIdMarker") if page.get(f"Next{name}")}
            has_more = page["IsTruncated"]

    def version(self) -> Self | None:
        """The name that the bucket would keep this file under, if it were replaced or deleted now."""
        is_kept = self.is_s3 and _VERSION not in self.name and (id_ := self.call("info").get("VersionId"))
        return self.with_name(f"{self.name}{_VERSION}{id_}") if is_kept else None

    def unlink(self, missing_ok: bool = True) -> None:
        if _VERSION in self.name:
            self._ask_s3("delete_object", Key=self._key, VersionId=self.name.partition(_VERSION)[2])
        elif self.exists():
            self.call("rm_file")

    def destroy(self) -> None:
        """Delete a file that was never the user's, and leave no version of it, if the bucket allows that."""
        with suppress(FileNotFoundError, StorageError):
            if version := self.version():
                version.unlink()
        self.unlink()

    def destroy_folder(self) -> None:
        """Likewise all that is below a folder."""
        files, folders = self.listing()
        for version in (file for file in files if _VERSION in file.name):
            with suppress(StorageError):
                version.unlink()
        for file in (file for file in files if _VERSION not in file.name):
            file.destroy()
        for folder in folders:
            folder.destroy_folder()

    def replace(self, target: PathLike) -> None:
        with self._reached() as (system, name):
            # Where there is no renaming, fsspec's own `mv` would read brackets in a name as a pattern.
            can_rename = type(system).mv is not require("fsspec", "s3").AbstractFileSystem.mv
            (system.mv if can_rename else system.cp_file)(name, str(target))
        self.destroy()


class _Ranges(io.RawIOBase):
    """A remote file, of which only the parts that are read are fetched."""

    def __init__(self, path: Remote) -> None:
        self.path, self.size, self.place = path, path.stat().st_size, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.place = max((0, self.place, self.size)[whence] + offset, 0)
        return self.place

    def readinto(self, buffer: Any) -> int:
        end = min(self.place + len(buffer), self.size)
        content = self.path.call("cat_file", start=self.place, end=end) if end > self.place else b""
        buffer[: len(content)] = content
        self.place += len(content)
        return len(content)
