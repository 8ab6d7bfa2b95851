"""`fill`: write the answers into the input's cells, as a file for a shop to import."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from bulkgen.commands.filling.import_file import FillOptions, FillSource, ImportFile
from bulkgen.commands.support.refused_inputs import require_accepted_input
from bulkgen.commands.support.rewrite import open_publishable_output, rewrite_output
from bulkgen.commands.support.session import Session, load_last_schema
from bulkgen.config.settings import JobConfig
from bulkgen.config.variables import require_expanded
from bulkgen.errors import JobError
from bulkgen.io.formats import detect_format
from bulkgen.io.sources import fetch_input
from bulkgen.io.storage import is_same_location
from bulkgen.output.chain import ChainedOutput, open_chain, require_usable
from bulkgen.output.fill import create_fill_context
from bulkgen.output.fill_results import JobAnswers, ResultReader
from bulkgen.output.fill_writer import FILL_SUFFIXES
from bulkgen.output.locations import resolve_against_output
from bulkgen.output.parquet import read_manifest
from bulkgen.plan.reshape import GROUP_ROWS
from bulkgen.prompts.files import TemplateFiles
from bulkgen.prompts.render import RenderContext, Renderer
from bulkgen.records import FilledVersion, RequestTemplate, Shape
from bulkgen.state.counts import count_rows
from bulkgen.state.filled import FilledCells
from bulkgen.state.writer import flag_unwritten_changes


def validate_fill(config: JobConfig, file: str) -> None:
    require_expanded(config.files.input)
    if Path(file).suffix.lower() not in FILL_SUFFIXES:
        raise JobError(
            f"Cannot tell what to write from the name {file}. Use a name that ends in one of "
            f"{', '.join(FILL_SUFFIXES)}."
        )
    if not config.filling.fill:
        raise JobError(
            "The job has no [fill] table. Add one, with a line for each column to fill, such as: "
            '"Body" = "{{ content }}"'
        )


def fill_input(
    session: Session, config: JobConfig, file: str, options: FillOptions, input_path: Path | None = None
) -> None:
    """Write the filled rows to a file that has passed `validate_fill`, and record which cells were filled.

    The input is fetched, unless `input_path` gives a local copy.
    """
    journal = session.journal

    def save_records(filled_cells: FilledCells) -> None:
        with journal.update_state() as job_state:
            if filled_cells.commit():
                job_state.last_run.filled_version = FilledVersion(job_state.last_run.filled_version.number + 1)
                flag_unwritten_changes(journal)
        rewrite_output(session)

    with open_source(session, config, input_path) as source, open_results(session, config, source) as reader:
        session.files.validate_destination(file)
        answers = JobAnswers(config.filling.fill, source.context, reader)
        import_file = ImportFile(config, session.context, journal, source, answers, options)
        import_file.write(file, save_records, waiting_rows=count_rows(journal).statuses["waiting"])


@contextmanager
def open_source(session: Session, config: JobConfig, input_path: Path | None) -> Iterator[FillSource]:
    """Fetch the file to fill, which can differ from the input that the job was run on."""
    with nullcontext(input_path) if input_path else fetch_input(config.files.input, config.files.rows) as path:
        is_other_file = _is_other_file(session, config)
        if source_manifest := read_manifest(path):
            require_usable(ChainedOutput(config.files.input, path, source_manifest))
        tables = (session.journal.last_request_template() or RequestTemplate()).data
        check_cancelled = session.context.interrupts.raise_if_interrupted
        context = create_fill_context(tables, config.files.folder, detect_format(path).convert, check_cancelled)
        yield FillSource(path, is_other_file, context)


@contextmanager
def open_results(session: Session, config: JobConfig, source: FillSource) -> Iterator[ResultReader]:
    """Open the output of a job or a step. Raise JobError if its guard refuses the file to fill."""
    check_cancelled = session.context.interrupts.raise_if_interrupted
    with open_publishable_output(session) as output_path:
        manifest = session.require_output_with_ids()
        last_run = manifest.last_run
        is_other_file = _is_other_file(session, config)
        with open_chain(ChainedOutput(config.files.output, output_path, manifest), check_cancelled) as chain:
            require_accepted_input(session, config, source.path, chain.earlier_outputs, is_other_input=is_other_file)
            shape = last_run.shape or Shape()
            if is_other_file and not _is_output(source.path):
                # The file is an export of the shop, so its rows are those that the first job of a chain has read.
                shape = last_run.feed_shape
            prints_any_column = _may_print_any_column(session, config, source.context)
            prompt_columns = None if prints_any_column else list(last_run.columns_used or ())
            yield ResultReader(chain, shape, load_last_schema(session.journal), prompt_columns)


def _is_other_file(session: Session, config: JobConfig) -> bool:
    run_input = resolve_against_output(session.files.output, session.require_output().input)
    return not is_same_location(config.files.input, run_input)


def _is_output(source: Path) -> bool:
    return source.is_file() and read_manifest(source) is not None


def _may_print_any_column(session: Session, config: JobConfig, context: RenderContext) -> bool:
    """Return whether a prompt can print columns that it does not name, through `row` or a group's `rows`."""
    request_template = session.journal.last_request_template() or RequestTemplate()
    files = TemplateFiles(request_template, Path(config.files.folder))
    renderer = Renderer(request_template, context._replace(template_files=files))
    return any(template.reads_any_column or GROUP_ROWS in template.finder.names for template in renderer.templates)
