"""`fill` for a job with steps."""

from contextlib import ExitStack
from pathlib import Path

from bulkgen.commands.fill import open_results, open_source
from bulkgen.commands.filling.import_file import FillOptions, ImportFile
from bulkgen.commands.steps.support.joined import write_joined_output
from bulkgen.commands.steps.support.session import StepSessions
from bulkgen.commands.steps.support.update import prepare_amendment, update_later_steps
from bulkgen.config.settings import JobConfig
from bulkgen.config.steps import name_step_in_errors
from bulkgen.errors import JobError, option_name
from bulkgen.output.fill_results import ResultReader
from bulkgen.output.fill_steps import StepAnswers, StepTemplates
from bulkgen.plan.step_names import require_fields
from bulkgen.state.counts import count_rows
from bulkgen.state.database import open_temporary
from bulkgen.state.filled import FilledCells
from bulkgen.state.step_fills import copy_records, merge_records


def fill_from_steps(
    sessions: StepSessions, config: JobConfig, file: str, options: FillOptions, input_path: Path | None = None
) -> None:
    """Write the filled rows to a file that has passed `validate_fill`, and record the cells in every step."""
    sessions.validate_destination(file)
    prepare_amendment(sessions)
    written = {name: session for name, session in sessions.steps.items() if session.manifest}
    if not written:
        raise next(iter(sessions.steps.values())).missing_output_error()

    with ExitStack() as stack:
        merged = stack.enter_context(open_temporary())

        def save_records(filled_cells: FilledCells) -> None:
            with merged.transaction():
                has_changes = filled_cells.commit()
            if has_changes:
                copy_records(merged, sessions.journals)
            update_later_steps(sessions)
            write_joined_output(sessions)

        source = stack.enter_context(open_source(next(iter(written.values())), config, input_path))
        readers: dict[str, ResultReader] = {}
        for name, session in written.items():
            with name_step_in_errors(name):
                readers[name] = stack.enter_context(open_results(session, config.steps[name], source))
        dimensions = [name for step in config.steps.values() for name in step.reading.dimensions]
        dimensions += [name for reader in readers.values() for name in reader.shape.each]
        templates = StepTemplates(
            config.filling.fill, source.context, list(config.steps), list(dict.fromkeys(dimensions))
        )

        merge_records(sessions.journals, merged)
        answers = StepAnswers(templates, readers, merged, config.selected_step)
        require_fields([cell.plain for cell in templates.cells], answers.columns)
        if config.selected_step and not answers.named_steps:
            raise JobError(
                f'No template of [fill] names the step "{config.selected_step}". Leave out {option_name("step")}.'
            )
        for name in sessions.steps:
            if name in answers.named_steps and name not in written:
                sessions.context.observer.warn(f"Step {name} has no output yet, so its cells are left alone.")
        waiting_rows = sum(count_rows(session.journal).statuses["waiting"] for session in sessions.selected.values())
        import_file = ImportFile(config, sessions.context, merged, source, answers, options)
        import_file.write(file, save_records, waiting_rows=waiting_rows)
