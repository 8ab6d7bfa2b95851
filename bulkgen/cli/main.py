"""The entry point of the `bulkgen` command."""

import signal


def main() -> None:
    # Python can drop a KeyboardInterrupt that is raised inside an import, and the job would then run. So until the
    # imports are done, Ctrl-C kills the process.
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    from bulkgen.cli.process import run_and_exit

    signal.signal(signal.SIGINT, previous_handler)
    run_and_exit()
