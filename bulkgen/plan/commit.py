"""Store a plan in the journal. Until then, the plan exists only in temporary tables and has changed nothing."""

import uuid

from bulkgen.config.job_files import list_job_files
from bulkgen.output.writer import relative_to_output
from bulkgen.plan.fingerprint import Fingerprint
from bulkgen.plan.planner import Plan
from bulkgen.records import LastRun, Run
from bulkgen.state.journal import Journal
from bulkgen.state.variants import commit_variants


def commit_plan(plan: Plan, journal: Journal, run: Run, fingerprint: Fingerprint) -> None:
    """Make the plan's rows and the job's current rules those of the journal, in one transaction."""
    template = plan.prepared.request_template
    with journal.transaction():
        journal.save_request_template(template.name, template)
        has_same_input = fingerprint.input_digest == journal.state().last_run.input_digest
        if plan.needed_steps and fingerprint.has_same_job and has_same_input:
            plan.table.resolve_unrendered_edits()
        plan.table.commit(run, template.name, has_removed_rows=plan.staging.has_removed_rows)
        for row_id in plan.prepared.retry.ids if plan.prepared.retry else ():
            plan.filled.forget_changed_columns(row_id)
        plan.filled.commit()
        commit_variants(journal)
        with journal.update_state() as job_state:
            _update_last_run(job_state.last_run, plan)
            if job_state.last_run.shares_requests:
                plan.table.commit_shared_requests()
            job_state.input_summary = plan.input_summary
            job_state.job_fingerprint = fingerprint.job_fingerprint
            job_state.last_run.input_digest = fingerprint.input_digest
            job_state.refused_inputs.pop(fingerprint.input_digest, None)
            job_state.has_unwritten_rows = True
        if plan.filled.has_any and (step := plan.prepared.config.step):
            from bulkgen.state.step_fills import attach_records  # Only a job with steps loads this.

            attach_records(journal, step.name)


def commit_preview(plan: Plan, journal: Journal, run: Run, positions: list[int]) -> int:
    """Queue only the rows at these positions, store what sending them needs, and return how many are queued.

    The journal's list of rows and its rules stay as they are, so a preview does not affect the guard.
    """
    template = plan.prepared.request_template
    with journal.transaction():
        queued = plan.table.queue_only(positions)
        if queued:
            journal.save_request_template(template.name, template)
            plan.table.commit_preview(run, template.name)
    return queued


def _update_last_run(last_run: LastRun, plan: Plan) -> None:
    prepared = plan.prepared
    config = prepared.config
    if last_run.request_template is None:
        last_run.output_id = uuid.uuid4().hex
    last_run.request_template = prepared.request_template.name
    last_run.rules = prepared.rules
    last_run.hashed_delivery_fields = plan.staging.earlier_hashes.field_sets
    last_run.flag_params = dict(config.prompts.flag_params)
    last_run.kept_templates = list(prepared.kept_templates)
    last_run.has_judge_waivers = bool(prepared.judge and prepared.judge.keeps_waivers)
    last_run.endpoints = [endpoint["name"] for endpoint in config.connection.endpoints]
    last_run.columns_used = plan.input_summary.columns_used
    last_run.reads_any_column = plan.reads_any_column or plan.rows_are_requests
    last_run.earlier_steps = plan.earlier_steps
    last_run.has_text_cells = plan.input_summary.has_text_cells
    job_files = list_job_files(config, prepared.included_files)
    last_run.files_read = [relative_to_output(file, config.files.output) for file in job_files]
    last_run.input_ending = plan.read_notes.ending
    last_run.shape = plan.input_summary.shape
    last_run.upstream = plan.input_summary.upstream
    if config.costs.dedupe or plan.staging.matcher.has_shared_predecessor():
        last_run.shares_requests = True
