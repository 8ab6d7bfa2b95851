"""Finds the files of `[publish]` even if the rest of the job is invalid, so that the report can show the mistake."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from bulkgen.config.documents import parse_options, read_toml, resolve_job_path
from bulkgen.config.invocation import record_invocation
from bulkgen.config.load import is_job_file, load_paths
from bulkgen.config.settings import JobConfig
from bulkgen.errors import JobError


def load_publish_paths(target: str, options: Mapping[str, Any], folder: Path) -> JobConfig | None:
    """Do what `load_paths` does, and add `[publish]` and the inputs. Return None if the job publishes no report."""

    def parse(values: Mapping[str, Any], start: Path) -> dict[str, Any]:
        return parse_options({key: values.get(key) for key in ("input", "data", "publish")}, start)

    try:
        path = Path(resolve_job_path(target, folder))
        settings = parse(read_toml(path), path.parent) if is_job_file(target) else parse({"input": target}, folder)
        settings |= parse(options, folder)
        if "report" not in settings.get("publish", {}):
            return None
        config = load_paths(target, options, folder).with_settings(**settings)
    except JobError:
        return None
    # The options may hold the mistake. The report's suggestions repeat the flags of the last run anyway.
    invocation = record_invocation(target, {}, folder)
    steps = {
        name: replace(step.with_settings(**settings), invocation=invocation) for name, step in config.steps.items()
    }
    return replace(config, invocation=invocation, steps=steps)
