"""The entry point of the `bulkgen` command."""

import gc
import signal


def main() -> None:
    # Python can drop a KeyboardInterrupt that is raised inside an import, and the job would then run. So until the
    # imports are done, Ctrl-C kills the process.
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Imports and rows leave next to no reference cycles, so frequent garbage collection only costs time.
    gc.set_threshold(100_000, 20, 100)
    from bulkgen.cli.process import run_and_exit

    # What has been imported stays for good, so no collection needs to visit it.
    gc.freeze()
    signal.signal(signal.SIGINT, previous_handler)
    run_and_exit()
