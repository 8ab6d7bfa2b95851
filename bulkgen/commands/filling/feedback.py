"""Keeps a chained job from filling a cell that an earlier job prints.

The earlier job does not know the later one's texts, so it would take each for a change and buy the row every night.
"""

from contextlib import suppress
from pathlib import Path

from bulkgen.cancellation import CancelCheck
from bulkgen.errors import JobError, RowError
from bulkgen.io.cells import convert_value
from bulkgen.io.storage import file_digest, is_same_location
from bulkgen.output.chain import Chain, ChainedOutput
from bulkgen.output.parquet import OUTPUT_COLUMNS, InputColumnsReader
from bulkgen.plan.grouping import GroupRows, with_group_support
from bulkgen.plan.reshape import GROUP_ROWS
from bulkgen.prompts.files import TemplateFiles
from bulkgen.prompts.images import ImageLoader
from bulkgen.prompts.render import RenderContext, Renderer
from bulkgen.prompts.templates import Template
from bulkgen.records import Json, RequestTemplate


def require_no_feedback(
    chain: Chain, input_name: str, source: Path, columns: list[str], check_cancelled: CancelCheck
) -> None:
    """Raise JobError if the input is the first job's, and a job before the last one prints one of these columns."""
    earlier_outputs = chain.earlier_outputs
    if not earlier_outputs or earlier_outputs[-1].manifest.last_run.upstream:
        return
    first = earlier_outputs[-1]
    if not _is_same_file(input_name, source, first.input_name):
        return
    for output in earlier_outputs:
        # In a chained job, such a name means the earlier job's result.
        reads_feed = output is first or output.is_step
        candidates = [column for column in columns if reads_feed or column not in OUTPUT_COLUMNS.names]
        if column := _find_printed_column(output, candidates, check_cancelled):
            raise JobError(
                f'[fill] cannot write "{column}", because the earlier job that writes {output.name} prints it, '
                "and would pay for every filled row again. Fill another column, or fill from that job."
            )


def _is_same_file(name: str, local_copy: Path, other_name: str) -> bool:
    """Return whether two inputs are one file, or one is a copy of the other."""
    if is_same_location(name, other_name):
        return True
    return local_copy.is_file() and file_digest(local_copy) == file_digest(Path(other_name))


def _find_printed_column(output: ChainedOutput, columns: list[str], check_cancelled: CancelCheck) -> str | None:
    """Return the first of the columns that the output's job prints, by its name or through `row` or `rows`."""
    manifest = output.manifest
    request_template = manifest.last_request_template or RequestTemplate()
    context = RenderContext(
        with_group_support(convert_value),
        ImageLoader(None).message_part,
        check_cancelled,
        (),
        TemplateFiles(request_template, output.path.parent),
    )
    templates = Renderer(request_template, context).templates
    _, row = next(InputColumnsReader(output.path, manifest).rows(manifest.input_columns), ("", {}))
    for column in columns:
        if column in (manifest.last_run.columns_used or ()):
            return column
        if any(
            _render(template, row | {column: "a"}) != _render(template, row | {column: "b"}) for template in templates
        ):
            return column
    return None


def _render(template: Template, row: Json) -> str | None:
    with suppress(RowError):
        return template.render({GROUP_ROWS: GroupRows([row])} | row)
    return None
