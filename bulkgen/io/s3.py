"""Storage on S3 or a compatible server, configured by the usual AWS environment variables and profiles."""

import copy
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

import obstore
from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError
from obstore.store import S3Store

from bulkgen.cancellation import CancelCheck, never_cancelled, run_in_background
from bulkgen.errors import JobError, RunError, UploadError
from bulkgen.io.aws import load_store_options
from bulkgen.io.globs import WILDCARD, may_match
from bulkgen.io.lease import Lease
from bulkgen.io.permissions import Permissions
from bulkgen.io.storage import JOURNAL_COPY_SUFFIX
from bulkgen.text import shorten

PART_BYTES = 8 << 20
TRANSFER_TIMEOUT_S = 900
READ_TIMEOUT_S = 60
LOCK_STATUS_TIMEOUT_S = 5
# A call about the lease must time out well within the term, so that a stalled call leaves time for another.
LEASE_CALLS_PER_TERM = 3
MIN_LEASE_TIMEOUT_S = 2


class S3Storage:
    """The `Storage` for an s3:// URL. Content passes through temporary files, and the lock is a `Lease`."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._bucket, _, self._key = url.removeprefix("s3://").rstrip("/").partition("/")
        is_valid_bucket = re.fullmatch(r"[\w.-]+", self._bucket, re.ASCII)
        is_valid_key = {"", ".", ".."}.isdisjoint(self._key.split("/"))
        if not (is_valid_bucket and is_valid_key):
            raise JobError(f"{url} must have the form s3://bucket/key.")
        self._options = load_store_options(url, self._bucket)
        self._lease: Lease | None = None

    @cached_property
    def _store(self) -> Any:
        """Create the client when it is first needed, because that loads all of the system's certificates."""
        return self._create_store(TRANSFER_TIMEOUT_S, retries=5)

    def with_suffix(self, suffix: str) -> "S3Storage":
        """Return the storage of an object beside this one, which has the same settings and is guarded by its lease."""
        other = copy.copy(self)
        other._url = self._url.rstrip("/") + suffix
        other._key = self._key + suffix
        return other

    @contextmanager
    def fetch(self, check_cancelled: CancelCheck = never_cancelled) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="bulkgen-") as folder:
            destination = Path(folder, Path(self._key).name)
            with self._translate_errors():
                path = run_in_background(lambda: self._download(destination), check_cancelled)
            yield path

    def read_start(self, size: int, check_cancelled: CancelCheck) -> bytes | None:
        """Return up to `size` bytes from the start of the object, or None if it does not exist."""

        def read() -> bytes | None:
            with suppress(FileNotFoundError):
                # S3 refuses any range of an empty object.
                end = min(size, self._store.head(self._key)["size"])
                return bytes(self._store.get(self._key, options={"range": (0, end)}).bytes()) if end else b""
            return None

        with self._translate_errors():
            return run_in_background(read, check_cancelled)

    def read_end(self, size: int) -> bytes:
        # A server that cannot be reached is reported by the download that follows, so this does not try for long.
        with suppress(BaseError, OSError):
            store = self._create_store(READ_TIMEOUT_S, retries=1)
            return bytes(store.get(self._key, options={"range": {"suffix": size}}).bytes())
        return b""

    @contextmanager
    def replace(
        self, check_cancelled: CancelCheck = never_cancelled, *, like: Permissions | None = None
    ) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="bulkgen-") as folder:
            temp_path = Path(folder, Path(self._key).name)
            yield temp_path
            try:
                with self._translate_errors():
                    run_in_background(lambda: self._upload(temp_path), check_cancelled)
            except (JobError, RunError, OSError) as error:
                # An UploadError may be retried, which would not help with denied access or a missing bucket.
                error_class = RunError if isinstance(error, JobError) else UploadError
                raise error_class(f"The upload failed. {str(error).rstrip('.')}.") from None

    @contextmanager
    def lock(self, term_s: float, check_cancelled: CancelCheck) -> Iterator[None]:
        with self._translate_errors():
            lease = self._create_lease(term_s, timeout_s=max(MIN_LEASE_TIMEOUT_S, term_s / LEASE_CALLS_PER_TERM))
            lease.acquire(check_cancelled)
        self._lease = lease
        try:
            yield
        finally:
            lease.release()

    def lock_has_lapsed(self) -> bool:
        return self._lease is not None and self._lease.has_lapsed()

    def is_locked(self) -> bool:
        with suppress(BaseError, OSError, JobError):  # A user may be allowed to read the output but not its lease.
            return self._create_lease(term_s=0, timeout_s=LOCK_STATUS_TIMEOUT_S).appears_held()
        return False

    def touch(self) -> None:
        """Do nothing, because an object's modification time changes only when it is uploaded."""

    def _create_store(self, timeout_s: float, retries: int) -> Any:
        timeout = timedelta(seconds=timeout_s)
        read_timeout = timedelta(seconds=min(timeout_s, READ_TIMEOUT_S))
        client_options: Any = self._options.client_options | {"timeout": timeout, "read_timeout": read_timeout}
        return S3Store(
            self._bucket,
            **self._options.keywords,
            client_options=client_options,
            retry_config={"max_retries": retries, "retry_timeout": timeout},
        )

    def _create_lease(self, term_s: float, timeout_s: float) -> Lease:
        return Lease(self._create_store(timeout_s, retries=2), f"{self._key}.lease", self._url, term_s)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (PermissionDeniedError, UnauthenticatedError):
            raise JobError(
                f"Access to {self._url} is denied. Check the AWS variables and the bucket's policy."
            ) from None
        except FileNotFoundError:
            raise JobError(f'The bucket "{self._bucket}" does not exist. Check its name, and the endpoint.') from None
        except BaseError as error:
            cause = shorten(re.split(r"\n\s*Debug source", str(error))[0], 300)
            raise RunError(f"Cannot reach {self._url}: {cause}") from None

    def _download(self, path: Path) -> Path:
        """Download an object, a prefix or a glob, and return the local file, folder or glob that corresponds to it."""
        if self._download_object(self._key, path):
            return path
        if keys := self._list_keys(self._key):
            parquet_keys = [key for key in keys if key.lower().endswith(".parquet")]
            self._download_objects(parquet_keys or keys, self._key, path)
            return path
        wildcard = WILDCARD.search(self._key)
        if wildcard is None:
            return path
        prefix = self._key[: wildcard.start()].rpartition("/")[0]
        pattern = self._key.removeprefix(prefix).lstrip("/")
        folder = path.with_name("matches")
        keys = [key for key in self._list_keys(prefix) if may_match(key, self._key)]
        self._download_objects(keys, prefix, folder)
        return folder / pattern if keys else folder

    def _list_keys(self, prefix: str) -> list[str]:
        pages = self._store.list(f"{prefix}/" if prefix else None)
        keys = (metadata["path"] for page in pages for metadata in page)
        return [key for key in keys if not key.endswith(JOURNAL_COPY_SUFFIX)]

    def _download_objects(self, keys: list[str], prefix: str, folder: Path) -> None:
        for key in keys:
            self._download_object(key, folder / Path(key).relative_to(prefix))

    def _download_object(self, key: str, path: Path) -> bool:
        """Download one object, and keep its modification time. Return False if it does not exist."""
        try:
            result = self._store.get(key)
        except FileNotFoundError:
            return False
        modified_at = result.meta["last_modified"].timestamp()
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines(result.stream(PART_BYTES))
        os.utime(path, (modified_at, modified_at))
        return True

    def _upload(self, path: Path) -> None:
        """Upload a file. The object changes only at the very end, just after a renewal proves the lease is held."""
        # The writer is not used in a `with`, because closing it completes the upload, even after an error.
        writer = obstore.open_writer(self._store, self._key, buffer_size=PART_BYTES, max_concurrency=2)
        with path.open("rb") as file:
            while part := file.read(PART_BYTES):
                writer.write(part)
        writer.flush()
        if self._lease:
            self._lease.renew()
        if self.lock_has_lapsed():
            raise RunError("The lease could not be renewed in time.")
        writer.close()
