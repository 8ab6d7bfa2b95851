"""Images in requests. A stored request holds a file's name and digest; its bytes go in only as it is sent."""

import base64
import re
from functools import lru_cache
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple

from bulkgen.errors import RowError
from bulkgen.records import Json

MAX_IMAGE_BYTES = 20 << 20
SIGNATURES = {"png": rb"\x89PNG", "jpeg": rb"\xff\xd8\xff", "gif": rb"GIF8", "webp": rb"RIFF....WEBP"}
# Stands for a file until the request is sent. The digest makes a changed file a changed request.
VETTED = "bulkgen-image:"


class ImageFile(NamedTuple):
    kind: str
    data: bytes


class Images:
    """Reads no file outside `folder`, and sends none that differs from what was scanned."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder.resolve() if folder else None
        self.has_read_files = False
        self._digest = lru_cache(1024)(lambda name: _digest_of(self._read(name).data))

    def part(self, reference: str) -> Json:
        """Raises RowError."""
        if re.match("https?://", reference, re.I):
            return {"type": "image_url", "image_url": {"url": reference}}
        self.has_read_files = True
        return {"type": "image_url", "image_url": {"url": f"{VETTED}{self._digest(reference)}:{reference}"}}

    def inlined(self, messages: list[Json]) -> list[Json]:
        """Raises RowError if a file is not what it was when the input was scanned."""
        return [
            message | {"content": list(map(self._inline, message["content"]))}
            if isinstance(message.get("content"), list)
            else message
            for message in messages
        ]

    def _inline(self, part: Json) -> Json:
        image = part.get("image_url") if isinstance(part, dict) else None
        if not isinstance(image, dict) or not str(image.get("url")).startswith(VETTED):
            return part
        digest, _, name = image["url"].removeprefix(VETTED).partition(":")
        file = self._read(name)
        if _digest_of(file.data) != digest:
            raise RowError(f'the image "{name}" changed during the run')
        return part | {"image_url": {"url": f"data:image/{file.kind};base64,{base64.b64encode(file.data).decode()}"}}

    def _read(self, name: str) -> ImageFile:
        if self._folder is None:
            raise RowError(f'the image "{name}" is not an http(s) URL, and a remote input has no folder')
        try:
            path = (self._folder / name.replace("\\", "/")).resolve()
            if not path.is_relative_to(self._folder):
                raise RowError(f'the image "{name}" is outside the folder of the input')
            if not path.is_file():
                raise RowError(f'the image "{name}" does not exist in {self._folder}')
            if path.stat().st_size > MAX_IMAGE_BYTES:
                raise RowError(f'the image "{name}" is above the limit of {MAX_IMAGE_BYTES >> 20} MB')
            data = path.read_bytes()
        except (OSError, ValueError, RuntimeError) as error:
            raise RowError(f'the image "{name}" cannot be read ({error})') from None
        for kind, signature in SIGNATURES.items():
            if re.match(signature, data, re.S):
                return ImageFile(kind, data)
        raise RowError(f'"{name}" is not a PNG, JPEG, GIF or WebP image')


def _digest_of(data: bytes) -> str:
    return blake2b(data, digest_size=16).hexdigest()
