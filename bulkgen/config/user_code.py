"""Loads the Python functions that a job names, and locates errors in the user's files.

In this module, a reference is either the text FILE:FUNCTION or, from Python, the function itself.
"""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from hashlib import blake2b
from pathlib import Path
from types import ModuleType
from typing import Any

from bulkgen.config.parsers import split_reference
from bulkgen.errors import JobError, suggest

# These are the folders that were added to `sys.path` for a job's code.
_added_folders: list[Path] = []


class CodeLoader:
    """Loads the functions of one job. Each file is executed once, however many functions come from it."""

    def __init__(self) -> None:
        self._modules: dict[Path, ModuleType] = {}

    def load(self, reference: str | Callable[..., Any]) -> Callable[..., Any]:
        """Return the function or class that a reference names. Raise JobError if it cannot be loaded."""
        if not isinstance(reference, str):
            return reference
        file, name = split_reference(reference)
        if file not in self._modules:
            if not self._modules:
                _unload_earlier_jobs()
            _add_to_import_path(file.resolve().parent)
            self._modules[file] = _execute_file(file)
        module = self._modules[file]
        function: Callable[..., Any] | None = getattr(module, name, None)
        if not callable(function):
            raise JobError(f'{file} has no function "{name}". {suggest(name, _defined_names(module))}')
        return function


def function_name(reference: Any) -> str:
    """Return the name of the referenced function, looking through `functools.partial`."""
    if isinstance(reference, str):
        return split_reference(reference)[1]
    function = getattr(reference, "func", reference)
    return str(getattr(function, "__name__", type(reference).__name__))


def source_file(reference: Any) -> Path:
    """Return the file that defines the referenced function, or the function's name if it has no file."""
    if isinstance(reference, str):
        return split_reference(reference)[0]
    code = getattr(reference, "__code__", None)
    return Path(getattr(code, "co_filename", function_name(reference)))


def source_digest(reference: Any) -> str:
    """Return a hash of the referenced code. It is stored with failed rows, so the way it is made must not change."""
    if isinstance(reference, str):
        file, name = split_reference(reference)
        return blake2b(file.read_bytes() + name.encode(), digest_size=8).hexdigest()
    try:
        source = inspect.getsource(reference)
    except (OSError, TypeError):  # It was defined at an interactive prompt, or is not a plain function.
        source = function_name(reference)
    return blake2b(source.encode(), digest_size=8).hexdigest()


def format_user_error(error: BaseException, file: Path) -> str:
    """Describe an error, with the last line of the user's file that its traceback passed through."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) == file.resolve()]
    line_number = None
    message = str(error)
    excerpt = ""
    if frames:
        line_number = frames[-1].lineno
        if frames[-1].line:
            excerpt = f"\n    {frames[-1].line}"
    elif isinstance(error, SyntaxError):
        line_number = error.lineno
        message = error.msg
    location = f"{file}, line {line_number}" if line_number else file
    return f"{location}: {type(error).__name__}: {message}{excerpt}"


def _execute_file(file: Path) -> ModuleType:
    if not file.is_file():
        raise JobError(f"The Python file {file} does not exist. Its path is relative to the job file.")
    path_hash = blake2b(bytes(file.resolve()), digest_size=4).hexdigest()
    name = f"bulkgen_job_{file.stem}_{path_hash}"
    spec = importlib.util.spec_from_file_location(name, file.resolve())
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    try:
        # Compile the source, because the bytecode cache misses an edit of the same size within the same second.
        exec(compile(file.read_bytes(), file.resolve(), "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise JobError(f"Cannot load {format_user_error(error, file)}") from error
    return module


def _defined_names(module: ModuleType) -> list[str]:
    """Return the functions and classes that a module defines itself, leaving out those that it imports."""
    return [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]


def _add_to_import_path(folder: Path) -> None:
    """Let a file import the modules beside it. The folder goes last, so that none of them shadows a library."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
        _added_folders.append(folder)


def _unload_earlier_jobs() -> None:
    """Unload the modules that earlier jobs in this process imported from their folders.

    Otherwise a job could get another job's module of the same name, or its own module as it was before an edit.
    """
    for folder in _added_folders:
        for name, module in list(sys.modules.items()):
            if _is_imported_from(folder, name, module):
                del sys.modules[name]
        if str(folder) in sys.path:
            sys.path.remove(str(folder))
    _added_folders.clear()


def _is_imported_from(folder: Path, name: str, module: object) -> bool:
    file = getattr(module, "__dict__", {}).get("__file__")
    # Comparing strings first is much quicker than building paths for the thousands of modules that a host may have.
    if not isinstance(file, str) or not file.startswith(str(folder)):
        return False
    top_level = folder / name.partition(".")[0]
    return Path(file) == top_level.with_suffix(".py") or Path(file).is_relative_to(top_level)
