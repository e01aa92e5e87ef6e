"""The two stores behind a folder: a disk, and a prefix in S3, Google Cloud Storage or Azure through obstore."""

import errno
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

_PARTIAL = ".partial"
_NO_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)
_S3_OPTIONS = {"region", "scheme", "endpoint_override"}
# These tuned pyarrow's clients, whose URIs are read here too. They have no effect.
_IDLE_OPTIONS = {"allow_bucket_creation", "allow_bucket_deletion", "allow_delayed_open", "retry_limit_seconds"}
_OPTIONS = {"s3": _S3_OPTIONS, "gs": _S3_OPTIONS - {"region"}, "gcs": _S3_OPTIONS - {"region"}}
RETRIES = {
    "max_retries": 10,
    "retry_timeout": timedelta(minutes=3),
    "backoff": {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=15), "base": 2},
}
# A large file takes as long as it takes, but a silent server does not.
_CLIENT = {"timeout": timedelta(hours=24), "read_timeout": timedelta(seconds=120), "allow_http": True}
_SERVER_CODE = re.compile(r"status code: (\d+[^:]*)(?:.*?<Code>(\w+)</Code>)?", re.DOTALL)


class Entry(NamedTuple):
    base_name: str
    is_file: bool
    size: int = 0
    mtime_ns: int = 0


class Disk:
    def __init__(self, root: str) -> None:
        self._root = Path(root)

    def make(self, name: str) -> None:
        if not (folder := self._root / name).is_dir():
            new = [path for path in (folder, *folder.parents) if not path.exists()]
            folder.mkdir(parents=True, exist_ok=True)
            for path in new:
                sync(path.parent)

    def tidy(self, name: str) -> None:
        """Delete what a killed writer left half done."""
        for file in (self._root / name).glob(f".*{_PARTIAL}"):
            if file.is_file():
                file.unlink(missing_ok=True)

    def entries(self, name: str) -> list[Entry]:
        found = []
        with suppress(FileNotFoundError), os.scandir(self._root / name) as listing:
            for entry in listing:
                with suppress(FileNotFoundError):
                    if not (entry.name.startswith(".") and entry.name.endswith(_PARTIAL)):
                        facts = entry.stat()
                        found.append(Entry(entry.name, entry.is_file(), facts.st_size, facts.st_mtime_ns))
        return found

    def read(self, name: str) -> bytes:
        return (self._root / name).read_bytes()

    def write(self, name: str, data: bytes, *, new: bool = False) -> None:
        """With `new`, raises FileExistsError in place of replacing a file."""
        target = self._root / name
        self.make(os.path.dirname(name))
        partial = target.with_name(f".{uuid.uuid4().hex}{_PARTIAL}")
        try:
            with partial.open("wb") as stream:
                stream.write(data)
                stream.flush()
                os.fsync(stream.fileno())
            (_link if new else os.replace)(partial, target)
            sync(target.parent)
        finally:
            partial.unlink(missing_ok=True)

    def delete(self, name: str) -> None:
        (self._root / name).unlink(missing_ok=True)

    def delete_folder(self, name: str) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            shutil.rmtree(self._root / name)

    def download(self, name: str, target: Path) -> None:
        shutil.copyfile(self._root / name, target)


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        if target.exists():
            raise FileExistsError(target) from None
        source.replace(target)


def sync(path: Path) -> None:
    """Some mounts cannot sync a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


_OPTIONS |= {scheme: set() for scheme in ("az", "abfs", "abfss")}


class Objects:
    """Raises ValueError for a URI that names no place. It connects on first use, and again after it is pickled."""

    def __init__(self, uri: str) -> None:
        parts = urlsplit(uri)
        if parts.scheme not in _OPTIONS:
            raise ValueError(f"use a path, or a URI of {', '.join(_OPTIONS)} or file")
        known = _OPTIONS[parts.scheme]
        options = dict(parse_qsl(parts.query, keep_blank_values=True))
        if unknown := options.keys() - known - _IDLE_OPTIONS:
            raise ValueError(f"it has no option {min(unknown)[:40]}; there are {', '.join(sorted(known)) or 'none'}")
        self._prefix = unquote(parts.path).removeprefix("/").removesuffix("/")
        if self._prefix and {"", ".", ".."} & set(self._prefix.split("/")):
            raise ValueError("its path has an empty part, `.` or `..`")
        # In Azure's URIs the part before the @ is the container.
        user, _, bucket = ("", "", parts.netloc) if parts.scheme.startswith("abfs") else parts.netloc.rpartition("@")
        if not re.fullmatch(r"[\w.@-]+", bucket):
            raise ValueError("it names no bucket; in a key, write / as %2F")
        self._address = parts.scheme, bucket, user, tuple(sorted(options.items()))
        self.name = f"{parts.scheme}://{bucket}/{self._prefix}".rstrip("/")

    @property
    def _store(self) -> Any:
        settings = tuple(item for item in os.environ.items() if item[0].startswith(("AWS_", "GOOGLE_", "AZURE_")))
        return _connect(*self._address, settings)

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}".strip("/")

    def make(self, name: str) -> None:
        """An object store has no folders."""

    def tidy(self, name: str) -> None:
        """An object appears only once it is whole."""

    def entries(self, name: str) -> list[Entry]:
        key = self._key(name)
        with _as_os_errors():
            listing = self._store.list_with_delimiter(key or None)
        # Other clients mark a folder with an empty object of its own name.
        files = [each for each in listing["objects"] if each["path"] != key]
        return [
            *(
                Entry(os.path.basename(f["path"]), True, f["size"], int(f["last_modified"].timestamp() * 1e9))
                for f in files
            ),
            *(Entry(os.path.basename(folder), False) for folder in listing["common_prefixes"]),
        ]

    def read(self, name: str) -> bytes:
        return self.read_version(name)[0]

    def read_version(self, name: str) -> tuple[bytes, dict[str, Any]]:
        """The content, and the version that `swap` takes."""
        with _as_os_errors():
            reply = self._store.get(self._key(name))
            version = {key: reply.meta[key] for key in ("e_tag", "version") if reply.meta[key]}
            return bytes(reply.bytes()), version

    def write(self, name: str, data: bytes, *, new: bool = False) -> None:
        """With `new`, raises FileExistsError in place of replacing a file."""
        with _as_os_errors():
            self._store.put(self._key(name), data, mode="create" if new else "overwrite", use_multipart=False)

    def swap(self, name: str, data: bytes, version: dict[str, Any]) -> None:
        """Replace that version of a file. Raises FileExistsError if it has changed."""
        with _as_os_errors():
            self._store.put(self._key(name), data, mode=version, use_multipart=False)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError), _as_os_errors():
            self._store.delete(self._key(name))

    def delete_folder(self, name: str) -> None:
        for entry in self.entries(name):
            (self.delete if entry.is_file else self.delete_folder)(f"{name}/{entry.base_name}")

    def download(self, name: str, target: Path) -> None:
        with _as_os_errors(), target.open("wb") as stream:
            stream.writelines(self._store.get(self._key(name)))

    def upload(self, source: Path, name: str) -> None:
        """A large file goes in parts, which are removed if one is refused."""
        with _as_os_errors():
            self._store.put(self._key(name), source, chunk_size=max(16 << 20, source.stat().st_size // 9000))


@lru_cache(maxsize=32)
def _connect(scheme: str, bucket: str, user: str, given: tuple[tuple[str, str], ...], environment: object) -> Any:
    from obstore import store

    options = dict(given)
    shared: dict[str, Any] = {"retry_config": RETRIES, "client_options": _CLIENT}
    endpoint = options.get("endpoint_override")
    if endpoint and "://" not in endpoint:
        endpoint = f"{options.get('scheme', 'https')}://{endpoint}"
    if scheme == "s3":
        return store.S3Store(bucket, **shared, **_s3_settings(bucket, user, endpoint, options.get("region")))
    if scheme in ("gs", "gcs"):
        own: dict[str, Any] = {"base_url": endpoint} if endpoint else {}
        own |= {"skip_signature": True} if user == "anonymous" else {}
        return store.GCSStore(bucket, **shared, **own)
    return store.from_url(f"{scheme}://{bucket}", **shared)


def _s3_settings(bucket: str, user: str, endpoint: str | None, region: str | None) -> dict[str, Any]:
    """boto3 finds the keys where the URI and the environment have none: in a profile, or in the machine's role."""
    endpoint = endpoint or os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    settings: dict[str, Any] = {"disable_bulk_delete": True, **({"endpoint": endpoint} if endpoint else {})}
    if user:
        key, _, secret = user.partition(":")
        settings |= {"access_key_id": unquote(key), "secret_access_key": unquote(secret)}
    elif not os.environ.get("AWS_ACCESS_KEY_ID"):
        from obstore.auth.boto3 import Boto3CredentialProvider

        try:
            settings["credential_provider"] = Boto3CredentialProvider(ttl=timedelta(minutes=10))
        except ValueError:
            settings["skip_signature"] = True
    if not (region or endpoint):
        import pyarrow.fs

        region = pyarrow.fs.resolve_s3_region(bucket)
    return settings | ({"region": region} if region else {})


@contextmanager
def _as_os_errors() -> Iterator[None]:
    """obstore's messages run to many lines, and a server's reply may quote the key's id."""
    from botocore.exceptions import BotoCoreError
    from obstore.exceptions import AlreadyExistsError, BaseError, NotFoundError, PreconditionError

    try:
        yield
    except (AlreadyExistsError, PreconditionError):
        raise FileExistsError("it exists") from None
    except (BaseError, BotoCoreError, ValueError, FileNotFoundError) as error:
        found = _SERVER_CODE.search(text := str(error))
        cause = " ".join(filter(None, ["the store answered", *found.groups()])) if found else text.partition("\n")[0]
        absent = isinstance(error, NotFoundError | FileNotFoundError) and "NoSuchBucket" not in text
        raise (FileNotFoundError if absent else OSError)(cause) from None
