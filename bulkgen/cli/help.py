"""The layout of a command's `--help`: its own flags, and then the job's by subject."""

import click

# The same in every section. A longer flag gets a line of its own.
FLAG_WIDTH = 26
SUBJECTS = {
    "Files": "input output journal id where encoding delimiter sheet",
    "Provider": "provider model base_url api_key_env api header stream allow_fallback",
    "Prompt": "prompt system images max_tokens param group samples",
    "Answers": "schema check repairs tools turns tool_timeout allow_truncated review",
    "Money": "budget token_budget budget_per billing_source limit dedupe prompt_cache",
    "Batches": "batch wait due poll batch_rows",
    "Reruns": "on_change max_changed max_failed",
    "Pace and time": "rpm tpm concurrency attempts timeout patience deadline grace",
    "Beyond one machine": "ray workers publish_every lease",
}


class JobCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        flags = (each for each in self.get_params(ctx) if isinstance(each, click.Option))
        lines = {each.name: line for each in flags if (line := each.get_help_record(ctx))}
        by_subject = {
            subject: [lines.pop(name) for name in names.split() if name in lines] for subject, names in SUBJECTS.items()
        }
        sections = {"Options": list(lines.values()), **by_subject}
        for title, section in sections.items():
            with formatter.section(title):
                formatter.write_dl([(flag.ljust(FLAG_WIDTH), text) for flag, text in section], FLAG_WIDTH)
