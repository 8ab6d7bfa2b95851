"""Stops a slip in the job, or a broken feed, from buying the catalogue again or halving it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from msgspec import structs

from bulkgen.inputs.arrow import python_rows
from bulkgen.inputs.cells import printed, typed_cell
from bulkgen.job.settings import Job
from bulkgen.journal.journal import Journal
from bulkgen.output.parquet import read_manifest, read_tables
from bulkgen.output.seal import was_changed
from bulkgen.plan.estimate import estimate
from bulkgen.plan.survey import Survey
from bulkgen.prompts.request import Recipe
from bulkgen.text import Json, count_of, dollars

ALWAYS_ALLOWED = 100
SAMPLE_ROWS = 200


def objection(survey: Survey, journal: Journal, last_output: Path) -> str | None:
    """Why the run may not go ahead, if it may not."""
    job, counts = survey.brief.job, survey.counts
    if counts.drafts and not job.review:
        return (
            f"The job has no review now, and {count_of(counts.drafts, 'draft')} would be published unseen. "
            'Put it back and apply an editor\'s decisions, or set review = "optional" to publish them.'
        )
    allowed = max(ALWAYS_ALLOWED, job.max_changed.of(counts.answered_before))
    if job.on_change == "redo" or counts.replaced + counts.dropped <= allowed:
        return None
    harms = [f"{verb} {rows:,}" for verb, rows in (("replace", counts.replaced), ("drop", counts.dropped)) if rows]
    keys = _changed_keys(journal.last_recipe(), survey.brief.recipe, job)
    sentences = [
        f"This run would {' and '.join(harms)} of {counts.answered_before:,} answered rows, and max_changed allows "
        f"{allowed:,}: {', and '.join(_causes(survey, keys, last_output))}."
    ]
    if counts.to_send:
        sentences.append(f"Sending {count_of(counts.to_send, 'row')} would cost about {_cost(survey, journal)}.")
    if counts.undone:
        sentences.append("To go back for free, put back the job and the feed from before the undone run.")
    way_out = "If that is meant, pass --on-change redo"
    if keys and job.on_change == "stop":
        way_out += ", or --on-change keep to use the new job for new and edited rows only"
    return " ".join([*sentences, f"{way_out}."])


def _causes(survey: Survey, keys: list[str], last_output: Path) -> list[str]:
    counts, causes = survey.counts, []
    if keys:
        causes.append(f"the job's {' and '.join(keys)} changed")
    if survey.is_reshaped_anew:
        causes.append("the job's group, [each] or samples changed")
    if columns := _changed_columns(survey, last_output):
        causes.append(f"the input's column {' and '.join(columns)} changed")
    if counts.undone:
        causes.append(f"an undo withdrew {count_of(counts.undone, 'answer')}")
    if counts.rejected:
        causes.append(f"the check now turns down {count_of(counts.rejected, 'answer')}")
    if counts.dropped and (survey.scanned.has_ids or not causes):
        causes.append(f"{count_of(counts.dropped, 'row')} left the input, or changed id")
    return causes or ["their requests changed, or the rules that their answers must meet"]


def _cost(survey: Survey, journal: Journal) -> str:
    likely = estimate(survey, journal)
    if likely.cost_usd is None:
        return f"{likely.prompt_tokens + likely.completion_tokens:,} tokens"
    return dollars(likely.cost_usd)


def _changed_keys(old: Recipe | None, new: Recipe, job: Job) -> list[str]:
    old = old or new
    before, after = _by_job_key(old), _by_job_key(new)
    keys = [name for name in before | after if before.get(name) != after.get(name)]
    keys += [f"file {name}" for name, text in new.files.items() if old.files.get(name, text) != text]
    return keys + [f"file {Path(job.data[name]).name}" for name in new.data if old.data.get(name) != new.data[name]]


def _by_job_key(recipe: Recipe) -> dict[str, Any]:
    keys = structs.asdict(recipe)
    del keys["files"], keys["data"]
    keys["schema"] = keys.pop("schema_identity") or keys["schema"]
    params = keys.pop("params") | keys.pop("forced")
    keys["model"] = params.pop("model", recipe.model)
    return keys | {f"params.{name}": value for name, value in params.items() if name != "max_tokens"}


def _changed_columns(survey: Survey, last_output: Path) -> list[str]:
    """Compare a sample of the changed rows with the input that the last output carries."""
    manifest = None if was_changed(last_output) else read_manifest(last_output)
    carried = manifest.carried if manifest else {}
    columns = [name for name in survey.scanned.columns_used if name in carried and name in survey.carry.schema.names]
    if not columns:
        return []
    old_tables = read_tables(last_output, ["id", *(carried[name] for name in columns)])
    if survey.scanned.has_ids:
        positions = survey.steps.replaced_ids(SAMPLE_ROWS)
    else:
        positions = {str(position): position for position in range(1, SAMPLE_ROWS + 1)}

    def as_seen(row_id: str, cells: Iterable[Any]) -> Json:
        return survey.filled.unmasked(row_id, dict(zip(columns, cells, strict=True)))

    old = {positions[row_id]: (row_id, cells) for row_id, *cells in _cells(old_tables) if row_id in positions}
    differences: Counter[str] = Counter()
    for position, row in enumerate(_cells(table.select(columns) for table in survey.carry.tables()), 1):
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
