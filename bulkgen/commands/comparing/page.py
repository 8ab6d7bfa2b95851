"""Builds the page that `compare` writes."""

from bulkgen.commands.comparing.accuracy import rank_candidates
from bulkgen.commands.comparing.gold import Gold, Mark
from bulkgen.commands.preview import Sample, SampledRow
from bulkgen.config.settings import JobConfig
from bulkgen.output.pages.cards import Card, Panel, build_panel, compress_cards, format_inputs, truncate
from bulkgen.output.pages.charts import plot_accuracy
from bulkgen.output.pages.layout import write_page
from bulkgen.output.pages.prompt_diff import compare_requests, describe_request
from bulkgen.results import Comparison, PreviewRow
from bulkgen.text import format_count, to_json_text


def write_comparison_page(
    comparison: Comparison,
    ids: list[str],
    samples: dict[str, Sample],
    configs: dict[str, JobConfig],
    gold: Gold | None,
    marks: dict[str, dict[str, Mark]],
) -> None:
    """Write a page with a card for each row. The rows that the most candidates got wrong come first."""
    rows_by_candidate = {name: {row.result.id: row for row in sample.rows} for name, sample in samples.items()}
    cards = []
    for position, row_id in enumerate(ids):
        missing = SampledRow(PreviewRow(id=row_id, status="pending"), {}, [])
        rows = {name: rows_by_id.get(row_id, missing) for name, rows_by_id in rows_by_candidate.items()}
        inputs = {column: value for row in rows.values() for column, value in row.inputs.items()}
        panels = [_build_candidate_panel(name, row) for name, row in rows.items()]
        tags = ["failed"] if any(row.result.status == "failed" for row in rows.values()) else []
        card = Card(position, row_id, format_inputs(inputs), panels, tags)
        if gold:
            card.inputs[:0] = format_inputs({"Known answer": gold.expected[row_id]})
            _add_marks(card, [marks[name].get(row_id) for name in rows])
        cards.append(card)
    cards.sort(key=lambda card: -sum(panel.mark == "wrong" for panel in card.panels))

    ranking = rank_candidates(comparison.candidates)
    requests = {name: describe_request(sample.template, configs[name]) for name, sample in samples.items()}
    write_page(
        comparison.page,
        "compare.html",
        [compress_cards(cards)],
        comparison=comparison,
        row_count=len(ids),
        prompt_parts=compare_requests(requests),
        ranking=ranking,
        plot=plot_accuracy(ranking),
        warnings=gold.list_warnings() if gold else [],
    )


def _add_marks(card: Card, marks: list[Mark | None]) -> None:
    """Say on each panel whether it is right, and give the card the tags that the page filters by."""
    for panel, mark in zip(card.panels, marks, strict=True):
        if mark:
            panel.mark = "right" if mark.is_right else "wrong"
    outcomes = {mark.is_right for mark in marks if mark}
    if len(outcomes) > 1:
        card.tags.insert(0, "candidates differ")
    if outcomes:
        card.tags.insert(0, "right" if all(outcomes) else "wrong")


def _build_candidate_panel(name: str, row: SampledRow) -> Panel:
    result = row.result
    if result.status != "ok":
        return Panel(name, error=truncate(result.error or "Not answered"))
    panel = build_panel(name, result.content or to_json_text(result.tool_calls), has_fields=result.fields is not None)
    tokens = sum(attempt.usage.completion_tokens or 0 for attempt in row.attempts)
    panel.note = f"{format_count(tokens, 'token')} out, {format_count(len(row.attempts), 'request')}"
    if result.escalated:
        panel.note += ". Answered by the second model"
    if result.judge_reason:
        panel.note += f". Judge: {result.judge_reason}"
    return panel
