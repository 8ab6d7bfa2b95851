"""Finds the address, the region and the credentials for S3, as the AWS tools do.

Each comes from the environment, or else from the AWS profile. obstore reads only the environment, so boto3 reads the
profile. boto3 is slow to load, and is imported only if there is a profile.
"""

import os
import re
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from bulkgen.errors import JobError
from bulkgen.records import Json
from bulkgen.text import shorten

ENDPOINT_URL = re.compile(r"https?://([\w.-]+|\[[\w:]+\])(:\d{1,5})?(/[\w./-]*)?")
ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
REGION_VARIABLES = ("AWS_REGION", "AWS_DEFAULT_REGION")
# These values go into URLs and headers unchanged, and obstore panics if one holds a space or a line break.
VERBATIM_VARIABLES = (*ENDPOINT_VARIABLES, *REGION_VARIABLES, "AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN")
VERBATIM_VALUE = re.compile(r"[!-~]*")
# With one of these, the profile's credentials are not used.
OVERRIDING_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE")
CREDENTIAL_VARIABLES = (
    *OVERRIDING_VARIABLES,
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)
PROFILE_VARIABLES = ("AWS_PROFILE", "AWS_DEFAULT_PROFILE")
DEFAULT_PROFILE_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}


class StoreOptions(NamedTuple):
    """The arguments of an `S3Store`, in addition to what it reads from the environment."""

    keywords: Json
    client_options: Json


def load_store_options(url: str, bucket: str) -> StoreOptions:
    """Return the options for reaching a bucket. Raise JobError if the variables or the profile are unusable."""
    _validate_environment(url)
    keywords: Json = {}
    ca_bundle = os.environ.get("AWS_CA_BUNDLE")
    if _has_profile() or os.environ.get("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"):
        keywords, ca_bundle = _read_profile(bucket)
    endpoint = keywords.get("endpoint") or _first_variable(ENDPOINT_VARIABLES) or ""
    client_options: Json = {"allow_http": endpoint.startswith("http://")}
    if ca_bundle:
        try:
            client_options["root_certificate"] = Path(ca_bundle).expanduser().read_bytes()
        except OSError as error:
            raise JobError(f"The AWS certificate bundle {ca_bundle} cannot be read: {error.strerror}.") from None
    return StoreOptions(keywords, client_options)


def _validate_environment(url: str) -> None:
    """Raise JobError if an AWS variable is malformed, or if there is nowhere to get credentials from."""
    for name in VERBATIM_VARIABLES:
        value = os.environ.get(name, "")
        if not VERBATIM_VALUE.fullmatch(value):
            raise JobError(f"{name} holds a space, a line break or another stray character. Set it again.")
        if value and name in ENDPOINT_VARIABLES and not ENDPOINT_URL.fullmatch(value):
            raise JobError(f"{name} must be an address such as https://storage.example:9000.")
    is_metadata_disabled = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
    if is_metadata_disabled and not _first_variable(CREDENTIAL_VARIABLES) and not _has_profile():
        raise JobError(
            f"There are no credentials for {url}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
        )


def _first_variable(names: tuple[str, ...]) -> str | None:
    return next(filter(None, map(os.getenv, names)), None)


def _has_profile() -> bool:
    files = (Path(os.environ.get(name) or default).expanduser() for name, default in DEFAULT_PROFILE_FILES.items())
    return bool(_first_variable(PROFILE_VARIABLES)) or any(file.is_file() for file in files)


def _read_profile(bucket: str) -> tuple[Json, str | None]:
    """Return the keywords for an `S3Store`, and the path of the certificates to trust if one is set."""
    try:
        import boto3
        import botocore.session
        from botocore.exceptions import BotoCoreError, ClientError
    except ImportError:
        # Going on without the profile could send the data to another store than the one that it names.
        raise JobError("Reading the AWS profile needs boto3. Install bulkgen with its s3 extra.") from None
    try:
        core_session = botocore.session.Session()
        session = boto3.Session(botocore_session=core_session, region_name=_first_variable(REGION_VARIABLES))
        keywords = _find_address(session, bucket)
        if not _first_variable(OVERRIDING_VARIABLES):
            credentials = session.get_credentials()
            if credentials is None:
                raise ValueError("it gives no credentials")
            _current_credentials(credentials)  # This reports a broken profile before any transfer starts.
            keywords["credential_provider"] = partial(_current_credentials, credentials)
        return keywords, core_session.get_config_variable("ca_bundle")
    except (BotoCoreError, ClientError, ValueError, OSError) as error:
        raise JobError(
            f"The AWS profile cannot be used ({shorten(str(error), 200)}). Check AWS_PROFILE and ~/.aws."
        ) from None


def _find_address(session: Any, bucket: str) -> Json:
    """Return the region and the endpoint that an S3 client of this session would use. Nothing is sent."""
    from botocore import UNSIGNED
    from botocore.config import Config

    keywords: Json = {"region": session.region_name} if session.region_name else {}
    # An unsigned client does not look for credentials. Only obstore knows the variable AWS_ENDPOINT.
    variable = _first_variable(ENDPOINT_VARIABLES)
    explicit_url = variable if variable == os.environ.get("AWS_ENDPOINT") else None
    client = session.client("s3", endpoint_url=explicit_url, config=Config(signature_version=UNSIGNED))
    amazon = session.client("s3", config=Config(signature_version=UNSIGNED, ignore_configured_endpoint_urls=True))
    endpoint = client.meta.endpoint_url
    if endpoint == amazon.meta.endpoint_url and not variable:
        return keywords
    if not ENDPOINT_URL.fullmatch(endpoint):
        raise ValueError("its endpoint_url must be an address such as https://storage.example:9000")
    host = endpoint.partition("://")[2]
    wants_bucket_in_host = (client.meta.config.s3 or {}).get("addressing_style") == "virtual"
    # The AWS tools cannot put a bucket in front of an IP address or a name without a domain either.
    if wants_bucket_in_host and re.match(r"[\w.-]+\.[A-Za-z]", host) and not host.startswith(f"{bucket}."):
        endpoint = endpoint.replace("://", f"://{bucket}.", 1)
        keywords["virtual_hosted_style_request"] = True
    return keywords | {"endpoint": endpoint}


def _current_credentials(credentials: Any) -> Json:
    """Return botocore's credentials in obstore's form.

    They are marked as expired, so that obstore asks again for each request. botocore knows when they really expire,
    and renews them only then.
    """
    frozen = credentials.get_frozen_credentials()
    if not VERBATIM_VALUE.fullmatch(frozen.access_key + (frozen.token or "")):
        raise ValueError("its key or token holds a space or another stray character")
    return {
        "access_key_id": frozen.access_key,
        "secret_access_key": frozen.secret_key,
        "token": frozen.token,
        "expires_at": datetime.now(UTC),
    }
