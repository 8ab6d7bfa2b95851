"""Reads a job's input as rows, compiles the templates that are applied to them, and checks the columns they use."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from bulkgen.config.settings import CHAT_FIELDS, StepConfig
from bulkgen.errors import JobError, RowError, option_name, suggest
from bulkgen.io.cells import format_value
from bulkgen.io.chunks import ReadNotes, ReadOptions, RowChunk, RowOrigin
from bulkgen.io.columns import ColumnFinder, find_column
from bulkgen.io.formats import list_input, read_chunks
from bulkgen.output.parquet import OUTPUT_COLUMNS
from bulkgen.plan.grouping import OriginalValueRestorer, with_group_support
from bulkgen.plan.prepare import PreparedJob
from bulkgen.plan.reshape import GROUP_ROWS, Reshaper, job_shape
from bulkgen.plan.upstream import SOURCE_COLUMNS
from bulkgen.prompts.files import TemplateFiles
from bulkgen.prompts.render import REQUEST_COLUMNS, RenderContext, Renderer
from bulkgen.records import NO_SOURCE, Json, RequestTemplate, UsedStep
from bulkgen.state.filled import FilledCells
from bulkgen.state.journal import Journal

if TYPE_CHECKING:
    from bulkgen.plan.step_names import StepNames
    from bulkgen.prompts.templates import Template

DEFAULT_ID_COLUMNS = ("id", "custom_id")


class InputReader:
    """Reads one job's input, and knows each row's id, whether it is skipped, and which columns the job uses."""

    def __init__(
        self, prepared: PreparedJob, journal: Journal, filled: FilledCells, check_cancelled: Callable[[], None]
    ) -> None:
        config = prepared.config
        reading = config.reading
        path = prepared.input_path
        self._config = config
        self._path = path

        listing = list_input(path)
        self.format = listing.format
        self._listing_warning = listing.warning
        self.notes = ReadNotes()
        self.upstream = prepared.upstream

        # This turns a raw cell into the value that a template or a check sees.
        self.convert = self.format.convert
        if prepared.earlier:
            from bulkgen.plan.step_rows import with_step_support  # Only a job with steps loads this.

            self.convert = with_step_support(self.convert)
        self.render_context = RenderContext(
            with_group_support(self.convert) if reading.group else self.convert,
            prepared.images.message_part,
            check_cancelled,
            OUTPUT_COLUMNS.names if self.upstream else (),
            TemplateFiles(prepared.request_template, Path(config.files.folder)),
        )
        self.renderer = Renderer(prepared.request_template, self.render_context)
        if not self.renderer.rows_are_requests and not (
            config.prompts.model or config.prompts.flag_params.get("model")
        ):
            raise JobError(f"The job names no model. Set model, or pass {option_name('model', 'NAME')}.")
        self._where = self.render_context.compile("where", reading.where, is_expression=True) if reading.where else None
        # These templates decide whether a row's answer is valid, and are no part of its request.
        self.validation_templates: list[Template] = []
        self.check_renderer = None
        checks = prepared.code.validators.checks
        if checks and checks.uses_columns:
            tables = prepared.request_template.data
            self.check_renderer = checks.create_renderer(config, tables, self.render_context.convert, check_cancelled)
            self.validation_templates += self.check_renderer.templates
        self.criteria = None
        if judge := prepared.judge:
            from bulkgen.plan.judging import CRITERIA_KEY  # Most jobs have no judge.

            context = self.render_context._replace(
                template_files=TemplateFiles(judge.sources, Path(config.files.folder))
            )
            self.criteria = context.compile(CRITERIA_KEY, judge.criteria)
            self.validation_templates.append(self.criteria)
        self.when = None
        if (when := prepared.code.validators.when) and when.needs_row:
            self.when = when.create_cell_selector(self.render_context.convert)
            self.validation_templates.append(self.when.template)
        self.templates = [*self.renderer.templates, *self.validation_templates]
        if self._where:
            self.templates.append(self._where)

        self._restorer = OriginalValueRestorer(filled, self.get_id) if filled.has_any else None

        if reading.id:
            self.id_finder = ColumnFinder([reading.id])
        elif reading.group or (self.upstream and not self.upstream.has_ids):
            self.id_finder = ColumnFinder([])
        else:
            self.id_finder = ColumnFinder(DEFAULT_ID_COLUMNS)
        # An earlier job without ids has numbered its rows, as in "2/fr". The numbers are shown, but identify no row.
        has_multiplied_rows = bool(self.upstream and self.upstream.record.feed_shape.each)
        self.copies_row_numbers = has_multiplied_rows and not (self.id_finder.names or reading.group)
        # The columns in which ids have been found so far.
        self.id_columns: set[str] = set()

        self.earlier_steps: list[UsedStep] = []
        self._step_names: StepNames | None = None
        self._reshaper = self._prepare_step(prepared, config.step, journal) if config.step else None
        if self._reshaper is None and (reading.group or reading.dimensions):
            self._reshaper = Reshaper(reading, self.render_context, journal, self._restorer, self.notes)
        self._reshape_expressions = self._reshaper.expressions if self._reshaper else []
        if self._step_names:
            self._step_names.find_in_expressions(self._reshape_expressions)
        if self.upstream:
            self.upstream.use_columns(self._expected_columns(), reads_any_column=self.reads_any_column)

    def _prepare_step(self, prepared: PreparedJob, step: StepConfig, journal: Journal) -> Reshaper | None:
        """Find the earlier steps that a step uses. Return a reshaper that joins them, unless they change no row."""
        from bulkgen.plan.step_names import StepNames, require_fields  # Only a job with steps loads these.
        from bulkgen.plan.step_rows import StepReshaper

        names = StepNames(step)
        self._step_names = names
        needed = names.find_in_templates(self.templates)
        if prepared.earlier is None:
            return None
        for kept in prepared.kept_templates.values():
            needed |= names.find_in_templates(self.create_renderer(kept).templates, is_current=False)
        visible = set(names.earlier) if self._config.validation.check else set()
        if prepared.retry_template:
            visible |= names.find_in_templates(self.create_renderer(prepared.retry_template).templates)
        if any(template.reads_any_column for template in self.templates):
            needed |= visible  # Such a template may print whatever the row holds.
        reshaper = StepReshaper(
            self._config.reading,
            self.render_context,
            journal,
            self._restorer,
            self.notes,
            step=step,
            results=prepared.earlier,
            get_id=self.get_id,
        )
        reshaper.select_steps(needed, visible, has_ids=not self.copies_row_numbers)
        require_fields(self.templates, reshaper.columns)
        self.earlier_steps = reshaper.list_used_steps(self._config.files.output)
        return reshaper if reshaper.changes_rows else None

    @property
    def warning(self) -> str | None:
        """A warning about the files and the lines that were left out, once the input has been read."""
        return " ".join(filter(None, (self._listing_warning, self.notes.warning))) or None

    @property
    def reads_any_column(self) -> bool:
        """Whether a template can read columns that it does not name, as it can through a group's `rows`."""
        names = self.relevant_columns()
        return names is None or bool(self._config.reading.group and GROUP_ROWS in names)

    @cached_property
    def _added_columns(self) -> set[str]:
        """The columns that come from `[each]`, `samples` and the earlier steps."""
        return {*(step.name for step in self.earlier_steps), *job_shape(self._config).each}

    def read_rows(self) -> Iterator[RowChunk]:
        """Read the input in chunks, and apply `group`, `each` and `samples`.

        Rows that `where` leaves out are included, because they still appear in the output. See `is_skipped`.
        """
        reading = self._config.reading
        options = ReadOptions(
            reading.encoding, reading.delimiter, reading.sheet, self._expected_columns(), notes=self.notes
        )
        chunks = read_chunks(self._path, options)
        if self.upstream:
            chunks = self.upstream.adapt(chunks)
        if self._step_names:
            chunks = self._step_names.refuse_clashing_columns(chunks, self._config.files.input)
        if self._reshaper:
            return self._reshaper.reshape(chunks)
        if self._restorer:
            return map(self._restorer.restore_chunk, chunks)
        return chunks

    def get_id(self, row: Json) -> str:
        """Return the row's id, or "" if it has none. Add the column that holds it to `id_columns`."""
        if self.copies_row_numbers:
            return str(row["id"])
        for column in self.id_finder.resolve(row).values():
            value = row[column]
            text = value if type(value) is str else format_value(value)  # Most ids are strings, and this saves a call.
            if text and not text.isspace():
                self.id_columns.add(column)
                return text
        return ""

    def is_skipped(self, row: Json, origin: RowOrigin) -> bool:
        """Return whether `where`, an earlier job or an earlier step leaves the row out."""
        if origin.is_skipped or (self.upstream and self.upstream.is_skipped(origin.members or [row])):
            return True
        if self._where is None:
            return False
        if origin.estimated_columns and not origin.estimated_columns.isdisjoint(self._where.finder.names):
            self.notes.estimates.unfiltered_rows += origin.source != NO_SOURCE
            return False
        return not self._where.is_true_for(row)

    def is_skipped_without_texts(self, row: Json, origin: RowOrigin) -> bool:
        """Return whether a row that waits for an earlier step's text is known to be left out once it has that text."""
        if self._where:
            columns = self._added_columns.intersection(self._where.finder.resolve(row).values())
            if any(row[column] is None for column in columns):
                return False
        try:
            return self.is_skipped(row, origin)
        except RowError:
            return False

    def select_input_fields(self, paths: Iterable[str]) -> list[str]:
        """Sort names such as `size.cm`, leaving out those that are empty only because an earlier step has no text."""
        added = self._added_columns if self.earlier_steps else ()
        return sorted({path for path in paths if re.split(r"[.\[]", path)[0] not in added})

    def create_renderer(self, request_template: RequestTemplate) -> Renderer:
        """Create a renderer for a request template other than the job's current one."""
        library = TemplateFiles(request_template, Path(self._config.files.folder))
        return Renderer(request_template, self.render_context._replace(template_files=library))

    def relevant_columns(self) -> list[str] | None:
        """Return the columns that a row's id, request and checks can depend on, or None if they can depend on any."""
        if any(template.reads_any_column for template in self.templates):
            return None
        names = list(self._expected_columns())
        if self.renderer.rows_are_requests:
            names += CHAT_FIELDS
        if self.upstream:
            names += [*SOURCE_COLUMNS, GROUP_ROWS]
        return names

    def require_columns(self, columns: list[str]) -> None:
        """Raise JobError if the job uses a name that is not in `resolve`, or has a [data] table named like one."""
        config = self._config
        for name in config.prompts.data:
            if find_column(name, columns):
                raise JobError(
                    f'"{name}" is both a table of [data] and a column of {config.files.input}. Rename the table.'
                )
        # `group` and `each` can use only the input's columns, and not the columns that `each` adds.
        dimensions = config.reading.dimensions
        input_columns = [name for name in columns if name not in dimensions]
        input_columns += [name for name in dimensions if f"input_{name}" in columns]
        for expression in self._reshape_expressions:
            self._require_names(expression.key, expression.finder, input_columns)
        for template in self.templates:
            self._require_names(template.key, template.finder, columns)
        if config.reading.id:
            self._require_names("id", self.id_finder, columns)
        # A chained job usually fills another file than its input.
        if config.filling.fill and config.step and not (config.step.earlier or self.upstream):
            from bulkgen.plan.fill_checks import require_fill_columns  # Only a job with steps loads this.

            require_fill_columns(config, columns)

    def _require_names(self, key: str, finder: ColumnFinder, columns: list[str]) -> None:
        """Raise JobError if the setting `key` uses a name that matches none of the columns."""
        config = self._config
        if self.upstream:
            self.upstream.require_clear_names(key, finder.names)
        if finder.missing_names:
            # The column may exist only in rows that were not rendered, which the finder has not seen.
            finder.resolve(dict.fromkeys([*columns, GROUP_ROWS] if config.reading.group else columns))
        if name := next(iter(finder.missing_names), None):
            advice = suggest(name, [*(self._step_names.earlier if self._step_names else ()), *columns])
            if self.format.name == "xlsx" and not config.reading.sheet:
                advice += " For another sheet, set sheet."
            raise JobError(f'{key} uses "{name}", and no row of {config.files.input} has it. {advice}')

    def _expected_columns(self) -> tuple[str, ...]:
        """Return the column names that the job looks for."""
        names = [name for template in self.templates for name in template.finder.names]
        names += [name for expression in self._reshape_expressions for name in expression.names]
        names += self.id_finder.names
        if self.renderer.rows_are_requests:
            names += REQUEST_COLUMNS
        return tuple(names)
