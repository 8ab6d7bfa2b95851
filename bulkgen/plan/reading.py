"""How a job reads its input: the batches, the templates that go over them, and the columns that those need."""

from collections.abc import Callable, Iterator
from pathlib import Path

from bulkgen.config.settings import CHAT_FIELDS
from bulkgen.errors import JobError, suggest
from bulkgen.io.cells import printed
from bulkgen.io.chunks import ReadOptions, RowChunk
from bulkgen.io.columns import ColumnFinder, find_column
from bulkgen.io.formats import listing_of, read_chunks
from bulkgen.output.parquet import COLUMNS, read_manifest
from bulkgen.plan.grouping import Unmasker, seeing_groups
from bulkgen.plan.prepare import PreparedJob
from bulkgen.plan.reshape import GROUP_ROWS, Reshaper
from bulkgen.prompts.files import Library
from bulkgen.prompts.render import REQUEST_COLUMNS, Renderer, Source
from bulkgen.records import Json, RequestTemplate
from bulkgen.state.filled import FilledCells
from bulkgen.state.journal import Journal

USUAL_IDS = ("id", "custom_id")
# In the output of another job, a row with neither has no answer.
ANSWER_COLUMNS = ("content", "tool_calls")


class Reading:
    def __init__(
        self, prepared: PreparedJob, journal: Journal, filled: FilledCells, check_cancelled: Callable[[], None]
    ) -> None:
        config, path = self._config, self._path = prepared.config, prepared.source
        listing = listing_of(path)
        self.format, self.warning = listing.format, listing.warning
        upstream = read_manifest(path) if path.is_file() and self.format.name == "parquet" else None
        self.is_chained = upstream is not None
        self.source = Source(
            seeing_groups(self.format.convert) if config.reading.group else self.format.convert,
            prepared.images.part,
            check_cancelled,
            COLUMNS.names if upstream else (),
            Library(prepared.request_template, Path(config.files.folder)),
        )
        self.renderer = Renderer(prepared.request_template, self.source)
        if not self.renderer.reads_requests and not (config.prompts.model or config.prompts.forced.get("model")):
            raise JobError("The job names no model. Set model, or pass --model.")
        self._where = (
            self.source.compile("where", config.reading.where, is_expression=True) if config.reading.where else None
        )
        self.templates = [*self.renderer.templates, *filter(None, [self._where])]
        self._unmasker = Unmasker(filled, self.id_of) if filled.has_any else None
        self._reshaper = (
            Reshaper(config, self.source, journal, self._unmasker)
            if config.reading.group or config.reading.dimensions
            else None
        )
        self._expressions = self._reshaper.expressions if self._reshaper else []
        has_no_id_column = config.reading.group or (upstream and not upstream.has_ids)
        self.ids = ColumnFinder([config.reading.id] if config.reading.id else [] if has_no_id_column else USUAL_IDS)
        # Those in which ids were found.
        self.id_columns: set[str] = set()

    def renderer_for(self, request_template: RequestTemplate) -> Renderer:
        """For another recipe than the job's own."""
        return Renderer(
            request_template, self.source._replace(library=Library(request_template, Path(self._config.files.folder)))
        )

    def batches(self) -> Iterator[RowChunk]:
        config = self._config
        batches = read_chunks(
            self._path,
            ReadOptions(
                config.reading.encoding, config.reading.delimiter, config.reading.sheet, self._names_expected()
            ),
        )
        if self._reshaper:
            return self._reshaper.batches(batches)
        return map(self._unmasker.batch, batches) if self._unmasker else batches

    def id_of(self, row: Json) -> str:
        for column in self.ids.columns(row).values():
            value = row[column]
            text = value if type(value) is str else printed(value)
            if text and not text.isspace():
                self.id_columns.add(column)
                return text
        return ""

    def skips(self, row: Json) -> bool:
        if self.is_chained and all(row[name] is None for name in ANSWER_COLUMNS):
            return True
        return self._where is not None and not self._where.value(row)

    def names_read(self) -> list[str] | None:
        """The columns that a row's id and request can depend on, or None if any can."""
        if any(template.reads_any_column for template in self.templates):
            return None
        names = [*self._names_expected(), *(CHAT_FIELDS if self.renderer.reads_requests else ())]
        return [*names, *ANSWER_COLUMNS] if self.is_chained else names

    def _names_expected(self) -> tuple[str, ...]:
        used = [name for template in self.templates for name in template.finder.names]
        shaping = [name for expression in self._expressions for name in expression.names]
        return *used, *shaping, *self.ids.names, *(REQUEST_COLUMNS if self.renderer.reads_requests else ())

    def require_columns(self, columns: list[str]) -> None:
        config = self._config
        if name := next((name for name in config.prompts.data if find_column(name, columns)), None):
            raise JobError(
                f'"{name}" is both a table of [data] and a column of {config.files.input}. Rename the table.'
            )
        # What `each` runs over is looked for among the input's own columns, and not among those that it makes.
        own = [name for name in columns if name not in config.reading.dimensions]
        own += [name for name in config.reading.dimensions if f"input_{name}" in columns]
        wanted = [(each.key, each.finder, own) for each in self._expressions]
        wanted += [(template.key, template.finder, columns) for template in self.templates]
        if config.reading.id:
            wanted.append(("id", self.ids, columns))
        for key, finder, known in wanted:
            if finder.missing:  # a column may be only in rows that were not rendered
                finder.columns(dict.fromkeys([*known, *([GROUP_ROWS] if config.reading.group else [])]))
            if name := next(iter(finder.missing), None):
                advice = suggest(name, known)
                if self.format.name == "xlsx" and not config.reading.sheet:
                    advice += " For another sheet, set sheet."
                raise JobError(f'{key} uses "{name}", and no row of {config.files.input} has it. {advice}')
