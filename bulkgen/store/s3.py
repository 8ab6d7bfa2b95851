"""A place on S3 or a server like it, reached with the usual AWS variables."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import obstore
from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError
from obstore.store import S3Store

from bulkgen.core.errors import JobError, RunError
from bulkgen.core.text import shorten
from bulkgen.store.lease import Lease

PIECE_BYTES = 8 << 20
CREDENTIALS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_SKIP_SIGNATURE",
)


class S3Place:
    def __init__(self, url: str) -> None:
        self._url = url
        self._bucket, _, self._key = url.removeprefix("s3://").rstrip("/").partition("/")
        if not self._bucket or not self._key or {"", ".", ".."} & set(self._key.split("/")):
            raise JobError(f"{url} must have the form s3://bucket/key.")
        if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true" and not any(map(os.getenv, CREDENTIALS)):
            raise JobError(f"There are no credentials for {url}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
        with self._explained():
            self._store = self._client(timeout_s=900, retries=5)
        self._lease: Lease | None = None

    def _client(self, timeout_s: float, retries: int) -> Any:
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or ""
        timeout = timedelta(seconds=timeout_s)
        return S3Store(
            self._bucket,
            client_options={"allow_http": endpoint.startswith("http://"), "timeout": timeout},
            retry_config={"max_retries": retries, "retry_timeout": timeout},
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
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

    @contextmanager
    def fetched(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="bulkgen-") as folder:
            path = Path(folder, Path(self._key).name)
            with self._explained():
                if not self._download(self._key, path):
                    under = (each["path"] for page in self._store.list(self._key + "/") for each in page)
                    for key in (key for key in under if key.lower().endswith(".parquet")):
                        self._download(key, path / Path(key).relative_to(self._key))
            yield path

    def _download(self, key: str, path: Path) -> bool:
        try:
            found = self._store.get(key)
        except FileNotFoundError:
            return False
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines(found.stream(PIECE_BYTES))
        return True

    @contextmanager
    def replacing(self) -> Iterator[Path]:
        """The object changes only when the upload completes, which is just after the lease is proved ours."""
        with tempfile.TemporaryDirectory(prefix="bulkgen-") as folder:
            draft = Path(folder, Path(self._key).name)
            yield draft
            self.require_held()
            try:
                with self._explained():
                    self._upload(draft)
            except (JobError, RunError, OSError) as error:
                raise RunError(f"The upload failed, and left {self._url} as it was. {error}") from None

    def _upload(self, draft: Path) -> None:
        # No `with`: closing is what completes the upload, and must not happen after a fault.
        writer = obstore.open_writer(self._store, self._key, buffer_size=PIECE_BYTES, max_concurrency=2)
        with draft.open("rb") as file:
            while piece := file.read(PIECE_BYTES):
                writer.write(piece)
        writer.flush()
        if self._lease:
            self._lease.renew()
            self._lease.require()
        writer.close()

    @contextmanager
    def held(self, term_s: float, while_waiting: Callable[[], None]) -> Iterator[None]:
        with self._explained():
            lease = Lease(self._client(max(2, term_s / 3), retries=2), f"{self._key}.lease", self._url, term_s)
            lease.acquire(while_waiting)
        self._lease = lease
        try:
            yield
        finally:
            lease.release()

    def require_held(self) -> None:
        if self._lease:
            self._lease.require()

    def touch(self) -> None:
        """An object's time changes only with an upload."""
