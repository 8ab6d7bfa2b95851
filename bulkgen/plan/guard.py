"""Stops a slip in the job, or a broken feed, from buying the catalogue again or halving it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from bulkgen.commands.session import Session
from bulkgen.inputs.arrow import python_rows
from bulkgen.inputs.cells import printed, typed_cell
from bulkgen.output.parquet import read_tables
from bulkgen.plan.estimate import estimate
from bulkgen.plan.survey import Survey
from bulkgen.prompts.request import Recipe
from bulkgen.text import count_of, dollars

ALWAYS_ALLOWED = 100
SAMPLE_ROWS = 200


def objection(survey: Survey, session: Session) -> str | None:
    job, counts = survey.job, survey.counts
    allowed = max(ALWAYS_ALLOWED, job.max_changed.of(counts.answered_before))
    if job.on_change == "redo" or counts.replaced + counts.dropped <= allowed:
        return None
    harms = [f"replace {counts.replaced:,}"] * bool(counts.replaced) + [f"drop {counts.dropped:,}"] * bool(
        counts.dropped
    )
    keys = _changed_keys(session.journal.recipes().get(session.journal.recall("recipe")), survey.recipe)
    causes = [f"the job's {' and '.join(keys)} changed"] * bool(keys)
    if columns := _changed_columns(survey, session):
        causes.append(f"the input's column {' and '.join(columns)} changed")
    if counts.rejected:
        causes.append(f"the check now turns down {count_of(counts.rejected, 'answer')}")
    if counts.dropped and (survey.scanned.has_ids or not causes):
        causes.append(f"{count_of(counts.dropped, 'row')} left the input, or changed id")
    likely = estimate(survey, session.journal)
    cost = (
        f"{likely.prompt_tokens + likely.completion_tokens:,} tokens"
        if likely.cost_usd is None
        else dollars(likely.cost_usd)
    )
    sending = f" Sending {count_of(counts.to_send, 'row')} would cost about {cost}." * bool(counts.to_send)
    keeping = ", or --on-change keep to use the new job for new and edited rows only" * (
        bool(keys) and job.on_change == "stop"
    )
    return (
        f"This run would {' and '.join(harms)} of {counts.answered_before:,} answered rows, and max_changed allows "
        f"{allowed:,}: {', and '.join(causes) or 'their requests changed'}.{sending} "
        f"If that is meant, pass --on-change redo{keeping}."
    )


def _changed_keys(old: Recipe | None, new: Recipe) -> list[str]:
    def keys(recipe: Recipe) -> dict[str, Any]:
        own = {name: getattr(recipe, name) for name in Recipe.__struct_fields__ if name not in ("params", "forced")}
        return (
            own
            | {f"params.{name}": value for name, value in (recipe.params | recipe.forced).items()}
            | {
                "model": recipe.forced.get("model", recipe.model),
                "params.model": None,
                "params.max_tokens": None,
            }
        )

    before, after = keys(old or new), keys(new)
    return [name for name in before | after if before.get(name) != after.get(name)]


def _changed_columns(survey: Survey, session: Session) -> list[str]:
    """Compare a sample of the changed rows with the input that the last output carries."""
    carried = session.manifest.carried if session.manifest else {}
    columns = [name for name in survey.scanned.columns_used if name in carried]
    if not columns:
        return []
    old_tables = read_tables(session.published, ["id", *(carried[name] for name in columns)])
    if survey.scanned.has_ids:
        positions = survey.spool.replaced_ids(SAMPLE_ROWS)
    else:
        positions = {str(position): position for position in range(1, SAMPLE_ROWS + 1)}
    old = {positions[row[0]]: row[1:] for row in _cells(old_tables) if row[0] in positions}
    differences: Counter[str] = Counter()
    for position, row in enumerate(_cells(table.select(columns) for table in survey.carry.tables()), 1):
        if position in old:
            pairs = zip(columns, old[position], row, strict=True)
            differences.update(name for name, was, now in pairs if _as_read(was) != _as_read(now))
    return [f'"{name}"' for name, count in differences.most_common(3) if count * 4 >= len(old)]


def _cells(tables: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
    for table in tables:
        yield from python_rows(table)


def _as_read(value: object) -> str:
    return printed(typed_cell(printed(value)))
