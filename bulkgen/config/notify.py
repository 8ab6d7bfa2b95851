"""Finds the URLs of `[notify]`. They are secrets, so no error message quotes one."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from bulkgen.config.documents import read_toml, resolve_job_path
from bulkgen.config.load import is_job_file
from bulkgen.config.variables import expand, list_names
from bulkgen.errors import JobError

ON_SUCCESS = "on_success"
ON_FAILURE = "on_failure"


def load_webhook_urls(target: str, options: Mapping[str, Any], folder: Path) -> dict[str, str]:
    """Load only `[notify]`, with its variables unexpanded. This works even if the rest of the job is invalid."""
    table = options.get("notify")
    if table is None and is_job_file(target):
        with suppress(JobError, OSError):
            table = read_toml(Path(resolve_job_path(target, folder))).get("notify")
    return {key: url for key, url in table.items() if isinstance(url, str)} if isinstance(table, Mapping) else {}


def expand_webhook_url(key: str, template: str) -> str | None:
    """Return the URL that a key of `[notify]` gives now, or None if the job asks for no notice."""
    url = expand(template, f"[notify] {key}").strip()
    if not url:
        return None
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not re.search(r"\s", url):
            return url
    names = list_names(template)
    advice = f" Check {' and '.join(names)}." if names else ""
    raise JobError(f"[notify] {key} must be a URL that starts with https:// or http://, and has no spaces.{advice}")
