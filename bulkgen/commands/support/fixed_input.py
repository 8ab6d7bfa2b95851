"""Keep a job's input the same for all the steps of a run and for its import file, which may be hours apart."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from bulkgen.cancellation import CancelCheck
from bulkgen.errors import JobError, RunError
from bulkgen.io.globs import expand_path
from bulkgen.plan.fingerprint import digest_input

# A run calls this with its local input and that input's digest once the guard has passed it. It returns a lasting copy.
KeepInput = Callable[[Path, str], Path]


@contextmanager
def copy_input(name: str, path: Path, input_digest: str, check_cancelled: CancelCheck) -> Iterator[Path]:
    """Yield a temporary copy of a file, a folder or a glob. Raise JobError if it no longer has this digest."""
    base, files = expand_path(path) or (path.parent, [path])
    with tempfile.TemporaryDirectory(prefix="bulkgen-") as temp_folder:
        # The copy keeps the name of a folder, whose suffix can say what it holds.
        folder = Path(temp_folder, base.resolve().name)
        try:
            for file in files:
                check_cancelled()
                copy = folder / file.relative_to(base)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
        except FileNotFoundError:
            raise changed_input_error(name) from None
        except OSError as error:
            problem = f"Cannot copy {name} for the rest of the run: {error.strerror or error}."
            raise RunError(f"{problem} Free some space in the temporary folder, or set TMPDIR.") from error
        copied_path = folder / path.relative_to(base)
        if digest_input(copied_path) != input_digest:
            raise changed_input_error(name)
        yield copied_path


def changed_input_error(name: str) -> JobError:
    return JobError(f"{name} changed while it was being read, so nothing was sent. Run again once it is complete.")
