"""What runs on a Ray actor: a local worker, fed and emptied in chunks."""

import asyncio
import gc
import os
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from bulkgen.config.parsers import is_reference, split_reference
from bulkgen.config.settings import JobConfig
from bulkgen.config.user_code import name_of
from bulkgen.errors import BulkgenError, JobError
from bulkgen.providers.endpoints import Credentials
from bulkgen.send.worker import MAX_IN_FLIGHT, LocalWorker, room_for_sockets
from bulkgen.text import shorten
from bulkgen.validation.job_code import job_code

MAX_LUGGAGE_BYTES = 20 << 20
# A number, the name of a worker's method, and its arguments.
Order = tuple[int, str, tuple[Any, ...]]


class CodeBundle(NamedTuple):
    """A job with the files that it needs on another machine, by their absolute paths here."""

    config: JobConfig
    files: dict[str, bytes]
    working_folder: Path

    @classmethod
    def of(cls, config: JobConfig) -> "CodeBundle":
        config = _moved(config.with_settings(rows=None), None)
        _require_portable(config)
        code: list[Any] = [*config.prompts.tools, config.validation.check, config.validation.schema]
        folders = {split_reference(each)[0].parent for each in code if is_reference(each)}
        packages = [marker.parent for folder in folders for marker in folder.glob("*/__init__.py")]
        paths = [path for folder in folders for path in folder.glob("*.py")]
        paths += [path for package in packages for path in package.rglob("*.py")]
        paths += (
            [Path(config.validation.schema)]
            if isinstance(config.validation.schema, str) and not config.validation.has_pydantic_model
            else []
        )
        if sum(path.stat().st_size for path in paths) > MAX_LUGGAGE_BYTES:
            raise JobError(
                f"The Python files beside the job's tools exceed {MAX_LUGGAGE_BYTES >> 20} MB. Move the tools."
            )
        return cls(config, {str(path): path.read_bytes() for path in paths}, Path.cwd())

    def unpack(self, folder: Path) -> JobConfig:
        """A node that has the very same files uses them in place, where the data beside them is too."""
        if all(Path(name).is_file() and Path(name).read_bytes() == data for name, data in self.files.items()):
            return self.config
        for name, data in self.files.items():
            path = _under(Path(name), folder)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        return _moved(self.config, folder)


def _require_portable(config: JobConfig) -> None:
    """Ray sends what a notebook defines by value, with all that it refers to."""
    from ray import cloudpickle

    for code in (*config.prompts.tools, config.validation.check, config.validation.schema):
        try:
            cloudpickle.dumps(code)  # type: ignore[no-untyped-call, unused-ignore]
        except Exception as error:  # whatever it refers to may refuse in its own way
            advice = 'Put it in a file and name it as "file.py:name", or run without ray.'
            raise JobError(
                f"{name_of(code)} cannot travel to Ray's workers ({shorten(str(error), 200)}). {advice}"
            ) from error


def _under(path: Path, folder: Path | None) -> Path:
    return path.resolve() if folder is None else folder / path.relative_to(path.anchor)


def _moved(config: JobConfig, folder: Path | None) -> JobConfig:
    def function(reference: Any) -> Any:
        if not is_reference(reference):
            return str(_under(Path(reference), folder)) if isinstance(reference, str) else reference
        file, name = split_reference(reference)
        return f"{_under(file, folder)}:{name}"

    return config.with_settings(
        tools=tuple(map(function, config.prompts.tools)),
        check=function(config.validation.check),
        schema=function(config.validation.schema),
    )


class RayActor:
    async def start(self, luggage: CodeBundle, credentials: list[Credentials]) -> BulkgenError | None:
        """Errors cross as values, so that Ray has nothing to log."""
        gc.set_threshold(100_000, 20, 100)  # the process is ours alone
        room_for_sockets(luggage.config.rate_limits.concurrency or MAX_IN_FLIGHT)
        self._folder = tempfile.TemporaryDirectory(prefix="bulkgen-")
        self._for_life = ExitStack()
        self._tasks: set[asyncio.Task[None]] = set()
        self._finished: list[tuple[int, Any]] = []
        with suppress(OSError):  # where the node has it, tools find files by relative paths as on the driver
            os.chdir(luggage.working_folder)
        try:
            config = luggage.unpack(Path(self._folder.name))
            self._worker = LocalWorker(
                credentials, config.retries.timeout, self._for_life.enter_context(job_code(config))
            )
        except BulkgenError as error:
            return error
        return None

    async def exchange(self, orders: list[Order]) -> list[tuple[int, Any]]:
        """Take new work, and hand over whatever has finished, without waiting for the rest."""
        for order in orders:
            task = asyncio.create_task(self._carry_out(*order))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        finished, self._finished = self._finished, []
        return finished

    async def _carry_out(self, number: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            result = await getattr(self._worker, method)(*arguments)
        except Exception as error:  # noqa: BLE001  (the driver raises it)
            result = error
        self._finished.append((number, result))
