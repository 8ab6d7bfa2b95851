"""Adds images to requests.

A stored request holds only a placeholder with the file's name and digest, so a changed file makes a changed request.
The file's bytes replace the placeholder just before the request is sent.
"""

import base64
import re
from functools import lru_cache
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple

from bulkgen.errors import RowError
from bulkgen.records import Json

MAX_IMAGE_BYTES = 20 << 20
MAX_CACHED_DIGESTS = 1024
FILE_SIGNATURES = {"png": rb"\x89PNG", "jpeg": rb"\xff\xd8\xff", "gif": rb"GIF8", "webp": rb"RIFF....WEBP"}
# A placeholder is a URL made of this prefix, the digest, a colon and the name. It is part of the request hash.
PLACEHOLDER_PREFIX = "bulkgen-image:"


class ImageFile(NamedTuple):
    format: str
    data: bytes


class ImageLoader:
    """Loads the images that rows refer to. It never reads a file outside `folder`, which is None for a remote input."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder.resolve() if folder else None
        self.has_read_files = False
        self._cached_digest = lru_cache(MAX_CACHED_DIGESTS)(lambda name: _digest(self._read(name).data))

    def message_part(self, reference: str) -> Json:
        """Return the message part for an image's URL or file name. Raise RowError if the file cannot be used."""
        if re.match("https?://", reference, re.I):
            url = reference
        else:
            self.has_read_files = True
            url = f"{PLACEHOLDER_PREFIX}{self._cached_digest(reference)}:{reference}"
        return {"type": "image_url", "image_url": {"url": url}}

    def inline_files(self, messages: list[Json]) -> list[Json]:
        """Return the messages with a data URL in place of each placeholder.

        Raise RowError if a file has changed since the input was scanned.
        """
        return [self._inline_message(message) for message in messages]

    def _inline_message(self, message: Json) -> Json:
        content = message.get("content")
        if not isinstance(content, list):
            return message
        return message | {"content": [self._inline_part(part) for part in content]}

    def _inline_part(self, part: Json) -> Json:
        image = part.get("image_url") if isinstance(part, dict) else None
        if not isinstance(image, dict) or not str(image.get("url")).startswith(PLACEHOLDER_PREFIX):
            return part
        expected_digest, _, name = image["url"].removeprefix(PLACEHOLDER_PREFIX).partition(":")
        file = self._read(name)
        if _digest(file.data) != expected_digest:
            raise RowError(f'the image "{name}" changed during the run')
        url = f"data:image/{file.format};base64,{base64.b64encode(file.data).decode()}"
        return part | {"image_url": {"url": url}}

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
        for image_format, signature in FILE_SIGNATURES.items():
            if re.match(signature, data, re.S):
                return ImageFile(image_format, data)
        raise RowError(f'"{name}" is not a PNG, JPEG, GIF or WebP image')


def _digest(data: bytes) -> str:
    return blake2b(data, digest_size=16).hexdigest()
