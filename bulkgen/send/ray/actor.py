"""The code that runs on a Ray actor, and the bundle that brings it the job's Python files."""

import asyncio
import gc
import os
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from bulkgen.config.parsers import is_reference, split_reference
from bulkgen.config.settings import JobConfig
from bulkgen.config.user_code import function_name
from bulkgen.errors import BulkgenError, JobError
from bulkgen.providers.endpoints import Credentials
from bulkgen.send.worker import MAX_IN_FLIGHT, LocalWorker, raise_open_file_limit
from bulkgen.text import shorten
from bulkgen.validation.job_code import load_job_code

if TYPE_CHECKING:
    from bulkgen.validation.checks.templates import LoadedChecks

MAX_BUNDLE_BYTES = 20 << 20

# A call's id, the name of a `Worker` method and its arguments. It is a plain tuple because one is pickled for each row.
RemoteCall = tuple[int, str, tuple[Any, ...]]


class CodeBundle(NamedTuple):
    """A job's config, with the files that its tools and validators need on another machine."""

    config: JobConfig
    # The contents of each file, by its absolute path on the driver.
    files: dict[str, bytes]
    working_folder: Path
    checks: "LoadedChecks | None"

    @classmethod
    def from_config(cls, config: JobConfig, checks: "LoadedChecks | None" = None) -> "CodeBundle":
        """Bundle the schema, and the modules and packages that lie beside the job's Python files."""
        config = _relocate_code(config.with_settings(rows=None), None)
        schema = config.validation.schema
        user_code: list[Any] = [*config.prompts.tools, config.validation.check, schema]
        for code in user_code:
            _require_picklable(code)

        folders = {split_reference(code)[0].parent for code in user_code if is_reference(code)}
        packages = [init_file.parent for folder in folders for init_file in folder.glob("*/__init__.py")]
        paths = [path for folder in folders for path in folder.glob("*.py")]
        paths += [path for package in packages for path in package.rglob("*.py")]
        if isinstance(schema, str) and not config.validation.has_pydantic_model:
            paths.append(Path(schema))
        if sum(path.stat().st_size for path in paths) > MAX_BUNDLE_BYTES:
            raise JobError(
                f"The Python files beside the job's tools exceed {MAX_BUNDLE_BYTES >> 20} MB. Move the tools."
            )
        return cls(config, {str(path): path.read_bytes() for path in paths}, Path.cwd(), checks)

    def extract(self, folder: Path) -> JobConfig:
        """Write the files under `folder`, and return a config that refers to them there.

        A node that already has identical files uses them where they are, so that the code finds any data beside them.
        """
        if all(Path(name).is_file() and Path(name).read_bytes() == data for name, data in self.files.items()):
            return self.config
        for name, data in self.files.items():
            path = _relocate_path(Path(name), folder)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        return _relocate_code(self.config, folder)


class RayActor:
    """Runs a `LocalWorker` for the driver. Errors are returned as values, so that Ray does not log them."""

    async def start(self, bundle: CodeBundle, credentials: list[Credentials]) -> BulkgenError | None:
        """Load the job's code and create the worker. Return the error if that fails."""
        gc.set_threshold(100_000, 20, 100)  # Nothing else runs in this process, so collecting less often is safe.
        raise_open_file_limit(bundle.config.rate_limits.concurrency or MAX_IN_FLIGHT)
        self._folder = tempfile.TemporaryDirectory(prefix="bulkgen-")
        self._resources = ExitStack()  # These stay open until Ray kills the actor.
        self._tasks: set[asyncio.Task[None]] = set()
        self._results: list[tuple[int, Any]] = []
        # If the node has the driver's working folder, tools can open files by the same relative paths.
        with suppress(OSError):
            os.chdir(bundle.working_folder)
        try:
            config = bundle.extract(Path(self._folder.name))
            secrets = [endpoint_credentials.secrets for endpoint_credentials in credentials]
            code = self._resources.enter_context(load_job_code(config, secrets, bundle.checks))
            self._worker = LocalWorker(credentials, config.retries.timeout, code)
        except BulkgenError as error:
            return error
        return None

    async def exchange(self, calls: list[RemoteCall]) -> list[tuple[int, Any]]:
        """Start these calls, and return the id and result of each earlier call that has finished."""
        for call in calls:
            task = asyncio.create_task(self._execute(*call))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        results = self._results
        self._results = []
        return results

    async def _execute(self, call_id: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            result = await getattr(self._worker, method)(*arguments)
        except Exception as error:  # noqa: BLE001  (The driver raises it.)
            result = error
        self._results.append((call_id, result))


def _require_picklable(code: Any) -> None:
    """Raise JobError unless Ray can send this. What a notebook defines is pickled with everything it refers to."""
    from ray import cloudpickle

    try:
        cloudpickle.dumps(code)  # type: ignore[no-untyped-call, unused-ignore]
    except Exception as error:  # An object that cannot be pickled may raise any kind of exception.
        problem = f"{function_name(code)} cannot be sent to Ray's workers ({shorten(str(error), 200)})."
        raise JobError(f'{problem} Put it in a file and name it as "file.py:name", or run without ray.') from error


def _relocate_code(config: JobConfig, folder: Path | None) -> JobConfig:
    """Return the config with the paths of its tools, check and schema passed through `_relocate_path`."""

    def relocate(code: Any) -> Any:
        if is_reference(code):
            file, name = split_reference(code)
            return f"{_relocate_path(file, folder)}:{name}"
        if isinstance(code, str):
            return str(_relocate_path(Path(code), folder))
        return code

    return config.with_settings(
        tools=tuple(map(relocate, config.prompts.tools)),
        check=relocate(config.validation.check),
        schema=relocate(config.validation.schema),
    )


def _relocate_path(path: Path, folder: Path | None) -> Path:
    """Return the same path under `folder`, or the absolute path if there is no folder."""
    return path.resolve() if folder is None else folder / path.relative_to(path.anchor)
