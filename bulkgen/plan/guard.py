"""Refuses a plan that changes too much, or that replaces answers because its input is broken.

Without the guard, a typo in the job could pay for every row again, and a truncated input could drop half the output.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec import structs

from bulkgen.errors import option_name
from bulkgen.io.arrow import python_rows
from bulkgen.io.cells import to_comparable_text
from bulkgen.output.checksum import is_modified
from bulkgen.output.parquet import read_manifest, read_tables
from bulkgen.plan.estimate import estimate
from bulkgen.plan.planner import Plan
from bulkgen.prompts.request import without_delivery_fields
from bulkgen.records import Json, RequestTemplate
from bulkgen.state.journal import Journal
from bulkgen.text import format_count, format_usd

# This many rows may always be replaced or dropped, whatever `max_changed` is.
ALWAYS_ALLOWED_CHANGES = 100
SAMPLE_ROWS = 200


def find_refusal(plan: Plan, journal: Journal, last_output: Path) -> str | None:
    """Return a message that explains why the plan is refused, or None if the run may go ahead."""
    config = plan.prepared.config
    counts = plan.counts
    if counts.drafts and not config.validation.review:
        return (
            f"The job no longer sets review, so {format_count(counts.drafts, 'draft')} would be published unapproved. "
            'Restore the setting and apply an editor\'s decisions, or set review = "optional" to publish them.'
        )
    allowed = max(ALWAYS_ALLOWED_CHANGES, config.reruns.max_changed.resolve(counts.answered_before))
    if config.reruns.on_change == "redo" or not (counts.replaced or counts.dropped):
        return None
    if counts.replaced + counts.dropped <= allowed:
        from bulkgen.plan.damage import find_damage  # It needs pyarrow.compute, which is slow to import.

        damage = find_damage(plan, journal, last_output)
        return damage and f"{damage} If the file is right, pass {option_name('on_change', 'redo')}."

    changes = {"replace": counts.replaced - counts.unjudged, "judge": counts.unjudged, "drop": counts.dropped}
    effects = [f"{verb} {rows:,}" for verb, rows in changes.items() if rows]
    old_template = journal.last_request_template()
    changed_settings = _changed_settings(old_template, plan.prepared.request_template, config.prompts.data)
    has_new_judge = plan.prepared.rules.judge not in ("", journal.state().last_run.rules.judge)
    if has_new_judge and (counts.unjudged or counts.rejected):
        changed_settings.append("judge")
    causes = _describe_causes(plan, changed_settings, last_output)
    sentences = [
        f"This run would {' and '.join(effects)} of {counts.answered_before:,} answered rows, but max_changed allows "
        f"{allowed:,}. The likely cause is that {', and '.join(causes)}."
    ]
    if counts.to_send:
        sentences.append(
            f"Sending {format_count(counts.to_send, 'row')} would cost about {_describe_cost(plan, journal)}."
        )
    if counts.undone:
        sentences.append(
            "To get the earlier texts back for free, restore the job and the input from before the undone run."
        )
    advice = f"To go ahead, pass {option_name('on_change', 'redo')}"
    has_new_requests = old_template is not None and _may_change_requests(old_template, plan.prepared.request_template)
    replaced_despite_keep = counts.rejected_despite_keep + counts.escalated
    keep_helps = (has_new_requests or "judge" in changed_settings) and replaced_despite_keep <= allowed
    if keep_helps and config.reruns.on_change == "stop":
        advice += f", or {option_name('on_change', 'keep')} to use the new job for new and edited rows only"
    return " ".join([*sentences, f"{advice}."])


def _describe_causes(plan: Plan, changed_settings: list[str], last_output: Path) -> list[str]:
    """Return a clause for each likely cause of the change."""
    counts = plan.counts
    causes = []
    if changed_settings:
        causes.append(f"the job's {' and '.join(changed_settings)} changed")
    if plan.has_new_shape:
        causes.append("the job's group, [each] or samples changed")
    if columns := _changed_columns(plan, last_output):
        causes.append(f"the input's column {' and '.join(columns)} changed")
    if counts.undone:
        causes.append(f"an undo withdrew {format_count(counts.undone, 'answer')}")
    if counts.rejected:
        causes.append(f"the checks now reject {format_count(counts.rejected, 'answer')}")
    if counts.escalated:
        causes.append(f"the `when` condition of [escalate] now matches {format_count(counts.escalated, 'answer')}")
    # Without ids, a row whose request has changed also counts as dropped, which another cause explains better.
    if counts.dropped and (plan.input_summary.has_ids or not causes):
        causes.append(f"{format_count(counts.dropped, 'row')} left the input, or changed id")
    return causes or ["their requests or the rules for their answers changed"]


def _describe_cost(plan: Plan, journal: Journal) -> str:
    """Return the estimated cost in dollars, or in tokens if the price is unknown."""
    estimated = estimate(plan, journal)
    if estimated.cost_usd is None:
        return f"{estimated.prompt_tokens + estimated.completion_tokens:,} tokens"
    return format_usd(estimated.cost_usd)


def _changed_settings(old: RequestTemplate | None, new: RequestTemplate, data_files: Mapping[str, str]) -> list[str]:
    """Return the names of the settings and files that differ between two request templates."""
    if old is None:
        return []
    old_settings = _to_settings(old)
    new_settings = _to_settings(new)
    changed = [key for key in old_settings | new_settings if old_settings.get(key) != new_settings.get(key)]
    changed += [f"file {name}" for name, text in new.files.items() if old.files.get(name, text) != text]
    changed += [f"file {Path(data_files[name]).name}" for name in new.data if old.data.get(name) != new.data[name]]
    return changed


def _may_change_requests(old: RequestTemplate, new: RequestTemplate) -> bool:
    """Return whether two request templates differ in anything but the tables that no prompt names."""
    texts = str((new.system, new.prompt, new.messages, new.images, new.files))
    used_tables = {name: table for name, table in new.data.items() if name in texts}
    return bool(_changed_settings(old, structs.replace(new, data=used_tables), dict.fromkeys(used_tables, "")))


def _to_settings(request_template: RequestTemplate) -> dict[str, Any]:
    """Return the values of a request template that affect the request hash, under their keys in the job file."""
    settings = structs.asdict(request_template)
    del settings["files"], settings["data"]
    settings["schema"] = settings.pop("schema_identity") or settings["schema"]
    params = without_delivery_fields(settings.pop("params") | settings.pop("flag_params"))
    settings["model"] = params.pop("model", request_template.model)
    return settings | {f"params.{name}": value for name, value in params.items() if name != "max_tokens"}


def _changed_columns(plan: Plan, last_output: Path) -> list[str]:
    """Return the quoted names of up to three input columns that differ in at least a quarter of the sampled rows.

    A sample of the changed rows is compared with the copy of the input's columns in the last output.
    """
    manifest = None if is_modified(last_output) else read_manifest(last_output)
    output_names = manifest.input_columns if manifest else {}
    input_names = [name for name in plan.input_columns.schema.names if not plan.is_step_column(name)]
    columns = [name for name in plan.input_summary.columns_used if name in output_names and name in input_names]
    if not columns:
        return []
    if plan.input_summary.has_ids:
        position_by_id = plan.table.replaced_ids(SAMPLE_ROWS)
    else:
        position_by_id = {str(position): position for position in range(1, SAMPLE_ROWS + 1)}

    def restore_originals(row_id: str, cells: Iterable[Any]) -> Json:
        return plan.filled.original_inputs(row_id, dict(zip(columns, cells, strict=True)))

    old_rows = _iter_rows(read_tables(last_output, ["id", *(output_names[name] for name in columns)]))
    sample = {position_by_id[row_id]: (row_id, cells) for row_id, *cells in old_rows if row_id in position_by_id}
    new_rows = _iter_rows(table.select(columns) for table in plan.input_columns.tables())
    differences: Counter[str] = Counter()
    for position, new_cells in enumerate(new_rows, 1):
        if position in sample:
            row_id, old_cells = sample[position]
            old = restore_originals(row_id, old_cells)
            new = restore_originals(row_id, new_cells)
            differences.update(
                name for name in columns if to_comparable_text(old[name]) != to_comparable_text(new[name])
            )
    return [f'"{name}"' for name, count in differences.most_common(3) if count * 4 >= len(sample)]


def _iter_rows(tables: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
    for table in tables:
        yield from python_rows(table)
