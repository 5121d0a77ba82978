"""Paths that may be URLs. A URL gets the part of Path's interface that hashweave uses, through pyarrow.fs."""

import contextlib
import dataclasses
import functools
import io
import re
import shutil
import tempfile
import types
import urllib.parse
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, cast

from hashweave.errors import InputError

# A key is taken as it is written, as the stores' command lines take it. A secret may hold a slash, and a
# question mark is a wildcard unless a parameter follows it.
_URL = re.compile(
    r"(?P<scheme>[a-zA-Z][a-zA-Z0-9+.-]+)://(?P<login>[^/?]*@|[^/:?]*:(?!\d{2,5}/)[^@]*@)?"
    r"(?P<host>[^/?]*)(?P<key>.*?)(?P<query>\?[^/?]*=.*)?",
    re.DOTALL,
)
_SCHEMES = ("s3", "gs", "hdfs", "file")
_BUFFER_BYTES = 2**18


@functools.cache
def _connect(origin: str, address: str) -> tuple[Any, str]:
    """Return a file system and its path for a bucket's root."""
    import pyarrow.fs  # here, so that `--help` need not wait for it

    if origin.partition(":")[0] not in _SCHEMES:
        raise InputError(f"cannot open {origin}: a URL must start with {'://, '.join(_SCHEMES)}://")
    try:
        return pyarrow.fs.FileSystem.from_uri(address)
    except (OSError, ValueError, NotImplementedError) as error:
        raise InputError(f"cannot open {origin}: {str(error).replace(address, origin)}") from None


@dataclasses.dataclass(frozen=True, order=True)
class Url:
    """A file or folder of a remote store. Its text never shows credentials or a query."""

    origin: str  # such as s3://bucket
    key: PurePosixPath
    address: str = dataclasses.field(compare=False, repr=False)  # the origin, with its credentials and query
    listed: Any = dataclasses.field(default=None, compare=False, repr=False)  # what a listing has told of it

    def __str__(self) -> str:
        return f"{self.origin}{self.key}"

    def __truediv__(self, name: str) -> "Url":
        return Url(self.origin, self.key / name, self.address)

    def __getattr__(self, name: str) -> Any:
        if name in ("name", "suffix", "parts"):
            return getattr(self.key, name)
        raise AttributeError(f"a URL has no {name}")

    @property
    def parent(self) -> "Url":
        return self / str(self.key.parent)

    @property
    def parents(self) -> list["Url"]:
        return [self / str(key) for key in self.key.parents]

    def with_name(self, name: str) -> "Url":
        return self.parent / name

    def resolve(self) -> "Url":
        return self

    def samefile(self, other: object) -> bool:
        return self == other

    @property
    def _store(self) -> Any:
        return _connect(self.origin, self.address)[0]

    @property
    def _path(self) -> str:
        return f"{_connect(self.origin, self.address)[1].rstrip('/')}{self.key}"

    def _info(self) -> Any:
        try:
            return self.listed or self._store.get_file_info(self._path)
        except OSError as error:
            hint = "Check the credentials and the endpoint"
            raise InputError(f"cannot reach {self}. {hint}: {error}") from None

    def exists(self) -> bool:
        return self._info().type.name != "NotFound"

    def is_file(self) -> bool:
        return self._info().type.name == "File"

    def is_dir(self) -> bool:
        return self._info().type.name == "Directory"

    def stat(self) -> Any:
        return types.SimpleNamespace(st_size=self._info().size, st_dev=self.origin, st_ino=self.key)

    def iterdir(self) -> list["Url"]:
        from pyarrow.fs import FileSelector

        infos = self._store.get_file_info(FileSelector(self._path))
        return [Url(self.origin, self.key / info.base_name, self.address, info) for info in infos]

    def open(self, mode: str, buffering: int = _BUFFER_BYTES) -> Any:
        """Open a binary stream. One for writing commits whatever it has been given, even after an error."""
        if mode != "rb":
            return self._store.open_output_stream(self._path, compression=None)
        file = self._store.open_input_file(self._path)
        return io.BufferedReader(file, buffering) if buffering else file

    def read_bytes(self) -> bytes:
        with self.open("rb", buffering=0) as file:
            return file.read()

    def mkdir(self, **_: bool) -> None:
        self._store.create_dir(self._path)

    def replace(self, target: "Url") -> None:
        self._store.move(self._path, target._path)

    def unlink(self, missing_ok: bool = False) -> None:
        if not missing_ok or self.exists():
            self._store.delete_file(self._path)


def as_path(given: Any) -> Path:
    """Return a Path, or for the text of a URL a `Url`, which stands in for one. Nothing is opened yet."""
    url = _URL.fullmatch(given) if isinstance(given, str) else None
    if url is None:
        return cast(Path, given) if isinstance(given, Url) else Path(given)
    scheme = url["scheme"].lower()
    if scheme == "file" and url["host"] in ("", "localhost"):
        return Path(urllib.parse.unquote(url["key"]))
    login = (url["login"] or "").replace("/", "%2F")
    address = f"{scheme}://{login}{url['host']}/{url['query'] or ''}"
    return cast(Path, Url(f"{scheme}://{url['host']}", PurePosixPath("/", url["key"].lstrip("/")), address))


@contextlib.contextmanager
def local_copy(path: Path) -> Iterator[Path | str]:
    """Yield a local file with this one's content, for a library that can only map files."""
    if isinstance(path, Path):
        yield path
        return
    with path.open("rb", buffering=0) as source, tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(source, copy, 2**24)
        copy.flush()
        yield copy.name
