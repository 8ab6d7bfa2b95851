"""A place on S3 or a server like it, reached with the usual AWS variables."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import obstore
from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError
from obstore.store import S3Store

from bulkgen.errors import JobError, RunError, UploadError
from bulkgen.io.globs import MAGIC, may_match
from bulkgen.io.lease import Lease
from bulkgen.records import Json
from bulkgen.runtime import CancelCheck, in_background, never_cancelled
from bulkgen.text import shorten

PIECE_BYTES = 8 << 20
LONGEST_TRANSFER_S = 900
LONGEST_SILENCE_S = 60
GLANCE_S = 5
# A call about the lease must end well within its term, so that a stalled one leaves time for another.
LEASE_CALLS_PER_TERM = 3
LEAST_LEASE_TIMEOUT_S = 2
ADDRESS = re.compile(r"https?://([\w.-]+|\[[\w:]+\])(:\d{1,5})?(/[\w./-]*)?")
ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
# These go into addresses and headers, where the client panics at a space or a line break.
SENT_AS_GIVEN = (*ENDPOINTS, "AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION")
CREDENTIALS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_SKIP_SIGNATURE",
)


def _require_sound_variables(url: str) -> None:
    for name in SENT_AS_GIVEN:
        if not re.fullmatch("[!-~]*", value := os.environ.get(name, "")):
            raise JobError(f"{name} holds a space, a line break or another stray character. Set it again.")
        if value and name in ENDPOINTS and not ADDRESS.fullmatch(value):
            raise JobError(f"{name} must be an address such as https://storage.example:9000.")
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true" and not (
        any(map(os.getenv, CREDENTIALS)) or _has_profile()
    ):
        raise JobError(
            f"There are no credentials for {url}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
        )


def _has_profile() -> bool:
    usual = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
    files = (Path(os.environ.get(name) or path).expanduser() for name, path in usual.items())
    return bool(os.environ.get("AWS_PROFILE")) or any(file.is_file() for file in files)


def _profile_options() -> Json:
    """Keys in the environment come first, as with any AWS tool."""
    if any(map(os.getenv, CREDENTIALS)) or not _has_profile():
        return {}
    try:
        import boto3  # slow to load
        from botocore.exceptions import BotoCoreError, ClientError
        from obstore.auth.boto3 import Boto3CredentialProvider
    except ImportError:
        if os.environ.get("AWS_PROFILE"):
            raise JobError("AWS_PROFILE needs boto3. Install bulkgen with its s3 extra.") from None
        return {}
    try:
        provider = Boto3CredentialProvider(boto3.Session())
        provider()
    except (BotoCoreError, ClientError, ValueError) as error:
        raise JobError(
            f"The AWS profile gives no credentials ({shorten(str(error), 200)}). Check AWS_PROFILE and ~/.aws."
        ) from None
    return {"credential_provider": provider}


class S3Storage:
    def __init__(self, url: str) -> None:
        self._url = url
        self._bucket, _, self._key = url.removeprefix("s3://").rstrip("/").partition("/")
        if not re.fullmatch(r"[\w.-]+", self._bucket, re.ASCII) or {"", ".", ".."} & set(self._key.split("/")):
            raise JobError(f"{url} must have the form s3://bucket/key.")
        _require_sound_variables(url)
        self._credentials = _profile_options()
        with self._explained():
            self._store = self._client(LONGEST_TRANSFER_S, retries=5)
        self._lease: Lease | None = None

    def _client(self, timeout_s: float, retries: int) -> Any:
        endpoint = next(filter(None, map(os.getenv, ENDPOINTS)), "")
        timeout, silence = timedelta(seconds=timeout_s), timedelta(seconds=min(timeout_s, LONGEST_SILENCE_S))
        return S3Store(
            self._bucket,
            **self._credentials,
            client_options={"allow_http": endpoint.startswith("http://"), "timeout": timeout, "read_timeout": silence},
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
    def fetched(self, check_cancelled: CancelCheck = never_cancelled) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="bulkgen-") as folder:
            path = Path(folder, Path(self._key).name)
            with self._explained():
                path = in_background(lambda: self._download_all(path), check_cancelled)
            yield path

    def _download_all(self, path: Path) -> Path:
        """An object, a prefix or a glob, laid out as a file, a folder or a glob."""
        if self._download(self._key, path):
            return path
        prefix, pattern = self._key, ""
        keys = self._keys_under(prefix)
        if not keys and (magic := MAGIC.search(self._key)):
            prefix = self._key[: magic.start()].rpartition("/")[0]
            pattern, path = self._key.removeprefix(prefix).lstrip("/"), path.with_name("matches")
            keys = [key for key in self._keys_under(prefix) if may_match(key, self._key)]
        for key in [key for key in keys if key.lower().endswith(".parquet") and not pattern] or keys:
            self._download(key, path / Path(key).relative_to(prefix))
        return path / pattern if keys else path

    def _keys_under(self, prefix: str) -> list[str]:
        return [each["path"] for page in self._store.list(f"{prefix}/" if prefix else None) for each in page]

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
    def replacing(self, check_cancelled: CancelCheck = never_cancelled) -> Iterator[Path]:
        """The object changes only when the upload completes, which is just after the lease is proved ours."""
        with tempfile.TemporaryDirectory(prefix="bulkgen-") as folder:
            draft = Path(folder, Path(self._key).name)
            yield draft
            try:
                with self._explained():
                    in_background(lambda: self._upload(draft), check_cancelled)
            except (JobError, RunError, OSError) as error:
                kind = RunError if isinstance(error, JobError) else UploadError
                raise kind(f"The upload failed. {str(error).rstrip('.')}.") from None

    def _upload(self, draft: Path) -> None:
        # No `with`: closing is what completes the upload, and must not happen after a fault.
        writer = obstore.open_writer(self._store, self._key, buffer_size=PIECE_BYTES, max_concurrency=2)
        with draft.open("rb") as file:
            while piece := file.read(PIECE_BYTES):
                writer.write(piece)
        writer.flush()
        if self._lease:
            self._lease.renew()
        if self.hold_has_lapsed():
            raise RunError("The lease could not be renewed in time.")
        writer.close()

    @contextmanager
    def held(self, term_s: float, check_cancelled: CancelCheck) -> Iterator[None]:
        with self._explained():
            lease = self._lease_of(term_s, timeout_s=max(LEAST_LEASE_TIMEOUT_S, term_s / LEASE_CALLS_PER_TERM))
            lease.acquire(check_cancelled)
        self._lease = lease
        try:
            yield
        finally:
            lease.release()

    def _lease_of(self, term_s: float, timeout_s: float) -> Lease:
        return Lease(self._client(timeout_s, retries=2), f"{self._key}.lease", self._url, term_s)

    def hold_has_lapsed(self) -> bool:
        return self._lease is not None and self._lease.has_lapsed()

    def is_held(self) -> bool:
        with suppress(BaseError, OSError, JobError):  # a reader may be allowed the output alone
            return self._lease_of(0, GLANCE_S).seems_held()
        return False

    def touch(self) -> None:
        """An object's time changes only with an upload."""
