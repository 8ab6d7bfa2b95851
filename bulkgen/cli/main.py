"""The entry point."""

import signal


def main() -> None:
    # Python can drop a KeyboardInterrupt that lands in an import, and the job would then run. So Ctrl-C kills for now.
    usual = signal.signal(signal.SIGINT, signal.SIG_DFL)
    from bulkgen.cli.process import run_and_exit

    signal.signal(signal.SIGINT, usual)
    run_and_exit()
