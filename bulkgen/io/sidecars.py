"""Recognises the files that other programs leave beside the data in a folder, such as caches and descriptions."""

import re
from contextlib import suppress
from pathlib import Path

from bulkgen.io.json_files import is_single_object
from bulkgen.text import load_json

# Hugging Face's `datasets` writes these. `map` and `filter` also leave their results beside the data, as caches.
DATASET_DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
DATASET_STATE = "state.json"
DATASET_CACHE = re.compile(r"cache-[0-9a-f]{8,}\w*\.arrow")
# Microsoft Office keeps a file with this prefix beside each file that is open.
OWNER_FILE_PREFIX = "~$"
# Beside files of these formats, a JSON file with one object describes them and is not a row.
ROW_SUFFIXES = frozenset((".jsonl", ".ndjson", ".csv", ".tsv"))
PROJECT_DOCUMENTS = ("readme", "license", "licence", "notice", "changelog", "citation", "datasheet")


def find_sidecars(files: list[Path]) -> set[Path]:
    """Return those of a folder's or a glob's files that hold no rows. If that would be all of them, return none."""
    sidecars = {file for file in files if _has_sidecar_name(file.name)}
    for folder in {file.parent for file in files if file.suffix == ".arrow"}:
        if data_names := _read_data_file_names(folder):
            arrow_files = (file for file in files if file.parent == folder and file.suffix == ".arrow")
            sidecars.update(file for file in arrow_files if file.name not in data_names)
    suffixes = {suffix.lower() for file in files for suffix in file.suffixes[-2:]}
    if suffixes & ROW_SUFFIXES:
        sidecars.update(file for file in files if file.suffix.lower() == ".json" and is_single_object(file))
    return sidecars if len(sidecars) < len(files) else set()


def is_project_document(file: Path) -> bool:
    """Return whether a document is about the files beside it, as a README is."""
    return file.stem.lower() in PROJECT_DOCUMENTS


def _has_sidecar_name(name: str) -> bool:
    return name in DATASET_DESCRIPTIONS or name.startswith(OWNER_FILE_PREFIX) or bool(DATASET_CACHE.fullmatch(name))


def _read_data_file_names(folder: Path) -> set[str]:
    """Return the names of the files that make up a saved Hugging Face dataset, or none for any other folder."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        state = load_json((folder / DATASET_STATE).read_bytes())
        return {entry["filename"] for entry in state["_data_files"]}
    return set()
