"""Measures a prompt that has attachments: images, documents, audio or video.

An attachment is billed by what it holds, and not by the length of its base64 or its URL. So it is left out of the
prompt's size, and is counted as a number of images that cost about as much.
"""

import base64
import binascii
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from bulkgen.records import Json
from bulkgen.text import encode_json

IMAGE_PART_TYPES = ("image_url", "image")
FILE_PART_TYPES = ("file", "input_file", "document", "input_audio", "audio_url", "video_url")
DATA_URL_PATTERN = re.compile(r"data:([\w/.+-]*)[^,]{0,200};base64,")
TEXT_TYPE_PATTERN = re.compile(r"text/|application/(json|xml|x-yaml)")
# A provider reads both the text of a page and a picture of it.
IMAGES_PER_PAGE = 2
# This applies to audio and video, and to a document whose pages cannot be counted.
BYTES_PER_IMAGE = 250_000
PDF_PAGE_PATTERN = re.compile(rb"/Type\s*/Page(?![A-Za-z0-9])")
PDF_OBJECT_STREAM_PATTERN = re.compile(rb"/Type\s*/ObjStm.{0,500}?stream\r?\n", re.S)
MAX_OBJECT_STREAM_BYTES = 1 << 20
MAX_OBJECT_STREAMS = 1000


class _AttachmentSize(NamedTuple):
    text_bytes: int
    # Other attachments count as the number of images that cost about as much.
    images: int


def measure_prompt(messages: list[Json], size: int) -> tuple[int, int]:
    """Return the bytes of text and the number of images in a request or an HTTP body whose JSON has `size` bytes."""
    images = 0
    for message in messages:
        content = message.get("content")
        if type(content) is not list:
            continue
        for part in content:
            if isinstance(part, dict) and (attachment := _measure_attachment(part)):
                size += attachment.text_bytes - len(encode_json(part))
                images += attachment.images
    return size, images


def _measure_attachment(part: Json) -> _AttachmentSize | None:
    """Return the size of one part of a message, or None if it is text."""
    part_type = part.get("type")
    if part_type not in IMAGE_PART_TYPES and part_type not in FILE_PART_TYPES:
        return None
    source = part.get("source")
    if isinstance(source, dict) and source.get("type") in ("text", "content"):
        return None
    media_type, encoded = _find_inline_data(part)
    if part_type in IMAGE_PART_TYPES and media_type != "application/pdf":
        return _AttachmentSize(0, 1)

    size = len(encoded) * 3 // 4
    if TEXT_TYPE_PATTERN.match(media_type):
        return _AttachmentSize(size, 0)
    pages = 0
    if media_type in ("application/pdf", ""):
        with suppress(binascii.Error, ValueError):
            pages = _count_pdf_pages(base64.b64decode(encoded))
    # A file that is given by its URL or its id has no known size, so it counts as one page.
    return _AttachmentSize(0, pages * IMAGES_PER_PAGE or max(IMAGES_PER_PAGE, math.ceil(size / BYTES_PER_IMAGE)))


def _find_inline_data(part: Json) -> tuple[str, str]:
    """Return the media type and the base64 of an attachment. Each is empty if the part does not have it."""
    inner = part.get("source") or part.get(part["type"]) or part
    fields: dict[str, Any] = inner if isinstance(inner, dict) else {"url": inner}
    for name in ("file_data", "data", "url"):
        value = fields.get(name)
        if not isinstance(value, str):
            continue
        if match := DATA_URL_PATTERN.match(value):
            return match[1], value[match.end() :]
        if name != "url":
            return str(fields.get("media_type") or ""), value
    return "", ""


def _count_pdf_pages(data: bytes) -> int:
    """Count the page objects in a PDF. This is only an estimate, and is 0 for a file that is encrypted or no PDF."""
    return sum(len(PDF_PAGE_PATTERN.findall(objects)) for objects in _read_pdf_objects(data))


def _read_pdf_objects(data: bytes) -> Iterator[bytes]:
    """Yield a PDF's bytes, and then the content of each compressed stream in which it keeps further objects."""
    yield data
    for match in islice(PDF_OBJECT_STREAM_PATTERN.finditer(data), MAX_OBJECT_STREAMS):
        compressed = data[match.end() : match.end() + MAX_OBJECT_STREAM_BYTES]
        with suppress(zlib.error):
            yield zlib.decompressobj().decompress(compressed, MAX_OBJECT_STREAM_BYTES)
