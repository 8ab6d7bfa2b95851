"""Stops a slip in the job, or a broken feed, from buying the catalogue again or halving it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from msgspec import structs

from bulkgen.config.settings import JobConfig
from bulkgen.io.arrow import python_rows
from bulkgen.io.cells import printed, typed_cell
from bulkgen.output.checksum import was_changed
from bulkgen.output.parquet import read_manifest, read_tables
from bulkgen.plan.estimate import estimate
from bulkgen.plan.planner import Plan
from bulkgen.records import Json, RequestTemplate
from bulkgen.state.journal import Journal
from bulkgen.text import count_of, format_usd

ALWAYS_ALLOWED = 100
SAMPLE_ROWS = 200


def check_guard(plan: Plan, journal: Journal, last_output: Path) -> str | None:
    """Why the run may not go ahead, if it may not."""
    config, counts = plan.prepared.config, plan.counts
    if counts.drafts and not config.validation.review:
        return (
            f"The job has no review now, and {count_of(counts.drafts, 'draft')} would be published unseen. "
            'Put it back and apply an editor\'s decisions, or set review = "optional" to publish them.'
        )
    allowed = max(ALWAYS_ALLOWED, config.reruns.max_changed.of(counts.answered_before))
    if config.reruns.on_change == "redo" or counts.replaced + counts.dropped <= allowed:
        return None
    harms = [f"{verb} {rows:,}" for verb, rows in (("replace", counts.replaced), ("drop", counts.dropped)) if rows]
    keys = _changed_keys(journal.last_request_template(), plan.prepared.request_template, config)
    sentences = [
        f"This run would {' and '.join(harms)} of {counts.answered_before:,} answered rows, and max_changed allows "
        f"{allowed:,}: {', and '.join(_causes(plan, keys, last_output))}."
    ]
    if counts.to_send:
        sentences.append(f"Sending {count_of(counts.to_send, 'row')} would cost about {_cost(plan, journal)}.")
    if counts.undone:
        sentences.append("To go back for free, put back the job and the feed from before the undone run.")
    way_out = "If that is meant, pass --on-change redo"
    if keys and config.reruns.on_change == "stop":
        way_out += ", or --on-change keep to use the new job for new and edited rows only"
    return " ".join([*sentences, f"{way_out}."])


def _causes(plan: Plan, keys: list[str], last_output: Path) -> list[str]:
    counts, causes = plan.counts, []
    if keys:
        causes.append(f"the job's {' and '.join(keys)} changed")
    if plan.is_reshaped_anew:
        causes.append("the job's group, [each] or samples changed")
    if columns := _changed_columns(plan, last_output):
        causes.append(f"the input's column {' and '.join(columns)} changed")
    if counts.undone:
        causes.append(f"an undo withdrew {count_of(counts.undone, 'answer')}")
    if counts.rejected:
        causes.append(f"the check now turns down {count_of(counts.rejected, 'answer')}")
    if counts.dropped and (plan.input_summary.has_ids or not causes):
        causes.append(f"{count_of(counts.dropped, 'row')} left the input, or changed id")
    return causes or ["their requests changed, or the rules that their answers must meet"]


def _cost(plan: Plan, journal: Journal) -> str:
    likely = estimate(plan, journal)
    if likely.cost_usd is None:
        return f"{likely.prompt_tokens + likely.completion_tokens:,} tokens"
    return format_usd(likely.cost_usd)


def _changed_keys(old: RequestTemplate | None, new: RequestTemplate, config: JobConfig) -> list[str]:
    old = old or new
    before, after = _by_job_key(old), _by_job_key(new)
    keys = [name for name in before | after if before.get(name) != after.get(name)]
    keys += [f"file {name}" for name, text in new.files.items() if old.files.get(name, text) != text]
    return keys + [
        f"file {Path(config.prompts.data[name]).name}" for name in new.data if old.data.get(name) != new.data[name]
    ]


def _by_job_key(request_template: RequestTemplate) -> dict[str, Any]:
    keys = structs.asdict(request_template)
    del keys["files"], keys["data"]
    keys["schema"] = keys.pop("schema_identity") or keys["schema"]
    params = keys.pop("params") | keys.pop("forced")
    keys["model"] = params.pop("model", request_template.model)
    return keys | {f"params.{name}": value for name, value in params.items() if name != "max_tokens"}


def _changed_columns(plan: Plan, last_output: Path) -> list[str]:
    """Compare a sample of the changed rows with the input that the last output carries."""
    manifest = None if was_changed(last_output) else read_manifest(last_output)
    carried = manifest.carried if manifest else {}
    columns = [
        name for name in plan.input_summary.columns_used if name in carried and name in plan.input_columns.schema.names
    ]
    if not columns:
        return []
    old_tables = read_tables(last_output, ["id", *(carried[name] for name in columns)])
    if plan.input_summary.has_ids:
        positions = plan.table.replaced_ids(SAMPLE_ROWS)
    else:
        positions = {str(position): position for position in range(1, SAMPLE_ROWS + 1)}

    def as_seen(row_id: str, cells: Iterable[Any]) -> Json:
        return plan.filled.unmasked(row_id, dict(zip(columns, cells, strict=True)))

    old = {positions[row_id]: (row_id, cells) for row_id, *cells in _cells(old_tables) if row_id in positions}
    differences: Counter[str] = Counter()
    for position, row in enumerate(_cells(table.select(columns) for table in plan.input_columns.tables()), 1):
        if position in old:
            row_id, cells = old[position]
            was, now = as_seen(row_id, cells), as_seen(row_id, row)
            differences.update(name for name in columns if _as_read(was[name]) != _as_read(now[name]))
    return [f'"{name}"' for name, count in differences.most_common(3) if count * 4 >= len(old)]


def _cells(tables: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
    for table in tables:
        yield from python_rows(table)


def _as_read(value: object) -> str:
    return printed(typed_cell(printed(value)))
