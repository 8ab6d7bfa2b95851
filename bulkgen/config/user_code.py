"""Loads the functions that a job names, and says where in the user's own file a fault lies."""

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


def source_digest(reference: Any) -> str:
    if isinstance(reference, str):
        file, name = split_reference(reference)
        return blake2b(file.read_bytes() + name.encode(), digest_size=8).hexdigest()
    try:
        source = inspect.getsource(reference)
    except (OSError, TypeError):  # it was typed at a prompt, or is no plain function
        source = name_of(reference)
    return blake2b(source.encode(), digest_size=8).hexdigest()


def name_of(reference: Any) -> str:
    if isinstance(reference, str):
        return split_reference(reference)[1]
    return str(getattr(getattr(reference, "func", reference), "__name__", type(reference).__name__))


def file_of(reference: Any) -> Path:
    if isinstance(reference, str):
        return split_reference(reference)[0]
    return Path(getattr(getattr(reference, "__code__", None), "co_filename", name_of(reference)))


# Those that were put on the import path for a job's sake.
_folders: list[Path] = []


def _open_folder(folder: Path) -> None:
    """Let a file import its neighbours. They come last, so that none hides a library."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
        _folders.append(folder)


def _forget_earlier_jobs() -> None:
    """In one process, a later job must not get an earlier one's `helper`, or its own as it was before an edit."""
    for folder in _folders:
        for name, module in list(sys.modules.items()):
            file, top = getattr(module, "__dict__", {}).get("__file__"), folder / name.partition(".")[0]
            if isinstance(file, str) and (Path(file) == top.with_suffix(".py") or Path(file).is_relative_to(top)):
                del sys.modules[name]
        if str(folder) in sys.path:
            sys.path.remove(str(folder))
    _folders.clear()


class Loader:
    """Runs each file once, however many functions come from it."""

    def __init__(self) -> None:
        self._modules: dict[Path, ModuleType] = {}

    def function(self, reference: str | Callable[..., Any]) -> Callable[..., Any]:
        if not isinstance(reference, str):
            return reference
        file, name = split_reference(reference)
        if file not in self._modules:
            if not self._modules:
                _forget_earlier_jobs()
            _open_folder(file.resolve().parent)
            self._modules[file] = _run_file(file)
        module = self._modules[file]
        function: Callable[..., Any] | None = getattr(module, name, None)
        if not callable(function):
            own = [key for key, each in vars(module).items() if getattr(each, "__module__", None) == module.__name__]
            raise JobError(f'{file} has no function "{name}". {suggest(name, own)}')
        return function


def _run_file(file: Path) -> ModuleType:
    if not file.is_file():
        raise JobError(f"The Python file {file} does not exist. Its path is relative to the job file.")
    name = f"bulkgen_job_{file.stem}_{blake2b(bytes(file.resolve()), digest_size=4).hexdigest()}"
    spec = importlib.util.spec_from_file_location(name, file.resolve())
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # From source: Python's cache would miss an edit of the same size within the same second.
        exec(compile(file.read_bytes(), file.resolve(), "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise JobError(f"Cannot load {describe(error, file)}") from error
    return module


def describe(error: BaseException, file: Path) -> str:
    """The error, at the last line of the user's file that it passed through."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) == file.resolve()]
    line, said, code = None, str(error), ""
    if frames:
        line = frames[-1].lineno
        code = f"\n    {frames[-1].line}" if frames[-1].line else ""
    elif isinstance(error, SyntaxError):
        line, said = error.lineno, error.msg
    where = f"{file}, line {line}" if line else file
    return f"{where}: {type(error).__name__}: {said}{code}"
