"""Compresses records one by one, so that each can be read alone, against a dictionary of what they have in common.

That is how a long system prompt, and the wording that answers share, come to be stored about once.
A packed record is its dictionary's number and one zstd frame. Dictionary 0 is the empty one. A short record is kept as
it is, behind a number that no dictionary has. Both kinds end in a checksum.
"""

import sqlite3
import zlib
from collections.abc import Callable

import zstandard

NUMBER_BYTES = 3
UNCOMPRESSED = b"\xff" * NUMBER_BYTES
# Below this, the time that compressing takes is worth more than the bytes that it saves.
SHORTEST_COMPRESSED = 320
CHECK_BYTES = 4
LEVEL = 1
# A dictionary is made once this much has been packed without one.
SAMPLE_BYTES = 256 << 10
TRAINED_BYTES = 64 << 10
# Training needs many samples. A few long ones serve as they are.
FEWEST_TO_TRAIN = 64


class Dictionaries:
    """New ones are held here until `save`, which must be part of any transaction that stores what they packed."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._unsaved: dict[int, tuple[str, bytes]] = {}
        self._unpackers: dict[bytes, Callable[[bytes], bytes]] = {}

    def decompress(self, packed: bytes) -> bytes:
        """Raises zstandard.ZstdError if the record is damaged."""
        if (head := packed[:NUMBER_BYTES]) == UNCOMPRESSED:
            record = packed[NUMBER_BYTES:-CHECK_BYTES]
            if _check_of(record) != packed[-CHECK_BYTES:]:
                raise zstandard.ZstdError("wrong checksum")
            return record
        if (unpack := self._unpackers.get(head)) is None:
            dictionary = self.dictionary(int.from_bytes(head))
            unpack = self._unpackers[head] = zstandard.ZstdDecompressor(dict_data=dictionary).decompress
        return unpack(packed[NUMBER_BYTES:])

    def latest(self, subject: str) -> int:
        (saved,) = self._db.execute("SELECT max(number) FROM dictionaries WHERE subject = ?", (subject,)).fetchone()
        return max((number for number, (own, _) in self._unsaved.items() if own == subject), default=saved or 0)

    def dictionary(self, number: int) -> zstandard.ZstdCompressionDict | None:
        if number in self._unsaved:
            return zstandard.ZstdCompressionDict(self._unsaved[number][1])
        found = self._db.execute("SELECT content FROM dictionaries WHERE number = ?", (number,)).fetchone()
        return zstandard.ZstdCompressionDict(zstandard.decompress(found[0])) if found else None

    def add(self, subject: str, content: bytes) -> int:
        (saved,) = self._db.execute("SELECT coalesce(max(number), 0) FROM dictionaries").fetchone()
        number = max([saved, *self._unsaved]) + 1
        self._unsaved[number] = subject, content
        return number

    def save(self) -> None:
        """They stay held, since the transaction may yet be rolled back."""
        for number, (subject, content) in self._unsaved.items():
            if not self._db.execute("SELECT 1 FROM dictionaries WHERE number = ?", (number,)).fetchone():
                stored = zstandard.compress(content)
                self._db.execute("INSERT INTO dictionaries VALUES (?, ?, ?)", (number, subject, stored))


class Compressor:
    """Packs records that are alike. `subject` names them, so that later runs use the same dictionary."""

    def __init__(self, dictionaries: Dictionaries, subject: str) -> None:
        self._dictionaries, self._subject = dictionaries, subject
        self._samples: list[bytes] = []
        self._sampled_bytes = 0
        self._use(dictionaries.latest(subject))

    def compress(self, record: bytes) -> bytes:
        if len(record) < SHORTEST_COMPRESSED:
            return UNCOMPRESSED + record + _check_of(record)
        if not self._number:
            self._learn_from(record[:SAMPLE_BYTES])
        return self._head + self._compress(record)

    def _use(self, number: int) -> None:
        self._number, self._head = number, number.to_bytes(NUMBER_BYTES)
        dictionary = self._dictionaries.dictionary(number)
        self._compress = zstandard.ZstdCompressor(LEVEL, dictionary, write_checksum=True, write_dict_id=False).compress

    def _learn_from(self, record: bytes) -> None:
        self._samples.append(record)
        self._sampled_bytes += len(record)
        if self._sampled_bytes >= SAMPLE_BYTES:
            self._use(self._dictionaries.add(self._subject, _dictionary_of(self._samples)))
            self._samples = []


def _check_of(record: bytes) -> bytes:
    return zlib.crc32(record).to_bytes(CHECK_BYTES)


def _dictionary_of(samples: list[bytes]) -> bytes:
    if len(samples) < FEWEST_TO_TRAIN:
        return b"".join(samples)
    # Segments of 1,000 bytes, matched by 8: given both, zstd does not search for others, which takes seconds.
    trained = zstandard.train_dictionary(TRAINED_BYTES, list(samples), k=1000, d=8, f=17, steps=1, level=LEVEL)
    return trained.as_bytes()
