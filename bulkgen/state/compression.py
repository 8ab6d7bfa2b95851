"""Compresses the journal's records with shared zstd dictionaries.

Each record is compressed separately, so that it can be read alone. The dictionary holds what the records have in
common, so a long system prompt and the wording that answers share are stored roughly once.

A compressed record is the number of its dictionary followed by one zstd frame. Dictionary 0 is the empty one. A short
record is stored as it is, after a number that no dictionary has. Both kinds end in a checksum.
"""

import sqlite3
import zlib
from collections.abc import Callable

import zstandard

HEADER_BYTES = 3
UNCOMPRESSED_HEADER = b"\xff" * HEADER_BYTES
CHECKSUM_BYTES = 4
COMPRESSION_LEVEL = 1
# Compressing a shorter record than this saves too few bytes to be worth the time.
MIN_COMPRESSED_BYTES = 320
# A dictionary is built once this much data has been compressed without one.
SAMPLE_BYTES = 256 << 10
DICTIONARY_BYTES = 64 << 10
# Training needs many samples. A few long ones are simply joined to form the dictionary.
MIN_TRAINING_SAMPLES = 64


class Dictionaries:
    """The dictionaries of one journal.

    A new dictionary stays in memory until `save`, which must be called in any transaction that stores records that
    were compressed with it.
    """

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        # This maps the number of each new dictionary to its subject and content.
        self._added: dict[int, tuple[str, bytes]] = {}
        self._decompressors: dict[bytes, Callable[[bytes], bytes]] = {}

    def decompress(self, stored: bytes) -> bytes:
        """Return the original record. Raise zstandard.ZstdError if it is damaged."""
        header = stored[:HEADER_BYTES]
        if header == UNCOMPRESSED_HEADER:
            record = stored[HEADER_BYTES:-CHECKSUM_BYTES]
            if _checksum(record) != stored[-CHECKSUM_BYTES:]:
                raise zstandard.ZstdError("wrong checksum")
            return record
        decompress = self._decompressors.get(header)
        if decompress is None:
            dictionary = self.load(int.from_bytes(header))
            decompress = zstandard.ZstdDecompressor(dict_data=dictionary).decompress
            self._decompressors[header] = decompress
        return decompress(stored[HEADER_BYTES:])

    def latest_number(self, subject: str) -> int:
        """Return the number of the newest dictionary for a subject, or 0 if there is none."""
        (saved,) = self._db.execute("SELECT max(number) FROM dictionaries WHERE subject = ?", (subject,)).fetchone()
        added = (number for number, (added_subject, _) in self._added.items() if added_subject == subject)
        return max(added, default=saved or 0)

    def load(self, number: int) -> zstandard.ZstdCompressionDict | None:
        if number in self._added:
            _, content = self._added[number]
            return zstandard.ZstdCompressionDict(content)
        result = self._db.execute("SELECT content FROM dictionaries WHERE number = ?", (number,)).fetchone()
        return zstandard.ZstdCompressionDict(zstandard.decompress(result[0])) if result else None

    def add(self, subject: str, content: bytes) -> int:
        """Add a dictionary in memory, and return its number."""
        (last_saved,) = self._db.execute("SELECT coalesce(max(number), 0) FROM dictionaries").fetchone()
        number = max([last_saved, *self._added]) + 1
        self._added[number] = (subject, content)
        return number

    def save(self) -> None:
        """Store the new dictionaries. They also stay in memory, because the transaction may still be rolled back."""
        for number, (subject, content) in self._added.items():
            if not self._db.execute("SELECT 1 FROM dictionaries WHERE number = ?", (number,)).fetchone():
                stored = zstandard.compress(content)
                self._db.execute("INSERT INTO dictionaries VALUES (?, ?, ?)", (number, subject, stored))


class Compressor:
    """Compresses similar records, and builds a dictionary once it has seen enough of them.

    `subject` names the kind of record, so that later runs use the same dictionary.
    """

    def __init__(self, dictionaries: Dictionaries, subject: str) -> None:
        self._dictionaries = dictionaries
        self._subject = subject
        self._samples: list[bytes] = []
        self._sampled_bytes = 0
        self._use_dictionary(dictionaries.latest_number(subject))

    def compress(self, record: bytes) -> bytes:
        if len(record) < MIN_COMPRESSED_BYTES:
            return UNCOMPRESSED_HEADER + record + _checksum(record)
        if not self._dictionary_number:
            self._add_sample(record[:SAMPLE_BYTES])
        return self._header + self._compress(record)

    def _use_dictionary(self, number: int) -> None:
        dictionary = self._dictionaries.load(number)
        compressor = zstandard.ZstdCompressor(COMPRESSION_LEVEL, dictionary, write_checksum=True, write_dict_id=False)
        self._dictionary_number = number
        self._header = number.to_bytes(HEADER_BYTES)
        self._compress = compressor.compress

    def _add_sample(self, record: bytes) -> None:
        self._samples.append(record)
        self._sampled_bytes += len(record)
        if self._sampled_bytes >= SAMPLE_BYTES:
            self._use_dictionary(self._dictionaries.add(self._subject, _build_dictionary(self._samples)))
            self._samples = []


def _checksum(record: bytes) -> bytes:
    return zlib.crc32(record).to_bytes(CHECKSUM_BYTES)


def _build_dictionary(samples: list[bytes]) -> bytes:
    if len(samples) < MIN_TRAINING_SAMPLES:
        return b"".join(samples)
    # Fixing the segment size (k) and the match size (d) stops zstd from searching for them, which takes seconds.
    trained = zstandard.train_dictionary(
        DICTIONARY_BYTES, list(samples), k=1000, d=8, f=17, steps=1, level=COMPRESSION_LEVEL
    )
    return trained.as_bytes()
