"""Works out how packing changes the number of requests and the tokens that an estimate expects for a row."""

from collections import Counter
from contextlib import closing
from itertools import islice
from math import ceil
from typing import NamedTuple

from msgspec import structs

from bulkgen.plan.planner import Plan
from bulkgen.providers.endpoints import primary_profile
from bulkgen.providers.packs import pack_key, pack_request, why_alone
from bulkgen.providers.prices import size_as_text
from bulkgen.records import Attempt, Json, Request
from bulkgen.text import encode_json, format_count

SAMPLE_ROWS = 1000
SAMPLE_BYTES = 8 << 20
# The JSON around one answer takes about this many tokens.
ITEM_TOKENS = 10
# A bill does not say what its input and its output cost. An output token usually costs about four input tokens.
OUTPUT_WEIGHT = 4


class Effect(NamedTuple):
    """What packing does to the mean row, compared with sending it alone."""

    requests: float = 1.0
    prompt_factor: float = 1.0
    added_completion_tokens: float = 0.0


class _Overhead(NamedTuple):
    """The bytes of a mean request, and those that a request, a pack and an item have besides the rows' prompts."""

    mean_request: float
    request: int
    pack: int
    item: int


class PackForecast:
    """Puts the first rows that a plan would send into packs, and takes the other rows to be like them."""

    def __init__(self, plan: Plan, rows: int, size: int) -> None:
        self._prepared = plan.prepared
        self._rows = rows
        self.size = size
        self._sampled = 0
        self._sampled_bytes = 0
        # These are the requests that could share a pack, by the group that they could share it with.
        self._groups: dict[tuple[str, int], list[Request]] = {}
        self._first_obstacle: str | None = None
        self._read_sample(plan)

        counts = [len(group) for group in self._groups.values()]
        # A row that is left over by itself is sent as an ordinary request.
        packed_rows = sum(count - (count % size == 1) for count in counts) if size > 1 else 0
        packs = sum(ceil(count / size) - (count % size == 1) for count in counts) if size > 1 else 0
        self.largest_pack = min(size, max(counts, default=1))
        self._overhead = self._measure_overhead()
        self.effect = self._find_effect(packed_rows / self._sampled, packs / self._sampled) if packs else Effect()

    def describe(self) -> str:
        """Return a sentence about the requests that the rows take."""
        requests = format_count(ceil(round(self._rows * self.effect.requests, 6)), "request")
        sentence = f"With pack = {self.size}, the answers take about {requests}."
        if self._first_obstacle:
            return f"{sentence} A row that {self._first_obstacle} is sent on its own."
        if self._sampled > 1 and self.largest_pack == 1:
            return f"{sentence} Only rows with the same system text, examples and params can share a request."
        return sentence

    def build_first_body(self, first: Request) -> Json | None:
        """Return the body of the pack that the first row is in, or None if that row goes alone."""
        group = next(iter(self._groups.values()), [])[: self.size]
        if len(group) < 2 or group[0].messages != first.messages:
            return None
        return self._build_pack_body([first, *group[1:]])

    def convert(self, attempts: list[Attempt]) -> list[Attempt]:
        """Return a request's earlier attempts, with the usage that they would have had at today's pack size."""
        # That a larger pack failed says nothing about these.
        attempts = [attempt for attempt in attempts if attempt.pack_size <= self.largest_pack or not attempt.error_code]
        # Only a row's first answer is packed. What was spent on it after that is expected to be spent again.
        for index, attempt in enumerate(attempts):
            if attempt.usage.prompt_tokens and attempt.usage.completion_tokens is not None:
                return [*attempts[:index], self._resize(attempt), *attempts[index + 1 :]]
        return attempts

    def _resize(self, attempt: Attempt) -> Attempt:
        earlier = self._find_effect(1, 1 / attempt.pack_size) if attempt.pack_size > 1 else Effect()
        effect = self.effect
        usage = attempt.usage
        old_prompt = usage.prompt_tokens or 0
        old_completion = usage.completion_tokens or 0
        prompt = round(old_prompt * effect.prompt_factor / earlier.prompt_factor)
        completion = max(1, round(old_completion + effect.added_completion_tokens - earlier.added_completion_tokens))
        cost_factor = (prompt + OUTPUT_WEIGHT * completion) / (old_prompt + OUTPUT_WEIGHT * old_completion)
        resized = structs.replace(
            usage,
            prompt_tokens=prompt,
            completion_tokens=completion,
            total_tokens=usage.total_tokens and prompt + completion,
            cached_tokens=min(prompt, round((usage.cached_tokens or 0) * effect.requests / earlier.requests)),
            cost_usd=usage.cost_usd and usage.cost_usd * cost_factor,
        )
        # A request's latency says little about that of one with many more rows, or many fewer.
        is_similar = self.largest_pack / 2 <= attempt.pack_size <= self.largest_pack * 2
        return structs.replace(attempt, usage=resized, latency_ms=attempt.latency_ms if is_similar else None)

    def _read_sample(self, plan: Plan) -> None:
        template = self._prepared.request_template
        samples = self._prepared.config.reading.samples or 1
        occurrences: Counter[tuple[str, bytes]] = Counter()
        count = min(self._rows, ceil(SAMPLE_ROWS / self.size) * self.size)
        with closing(plan.staging.wanted_answers()) as wanted:
            for request, size, is_first_answer in islice(wanted, count):
                self._sampled += 1
                self._sampled_bytes += size
                if key := is_first_answer and pack_key(request, template):
                    # The samples of one row never share a pack.
                    identity = (key, encode_json(request.messages[-1]))
                    self._groups.setdefault((key, occurrences[identity] % samples), []).append(request)
                    occurrences[identity] += 1
                else:
                    self._first_obstacle = self._first_obstacle or why_alone(request, template)
                if self._sampled_bytes > SAMPLE_BYTES:
                    break

    def _measure_overhead(self) -> _Overhead | None:
        if not self._groups:
            return None
        first = max(self._groups.values(), key=len)[0]
        blank = structs.replace(first, messages=[*first.messages[:-1], {"role": "user", "content": "."}])
        profile = primary_profile(self._prepared.config)
        alone = _measure(self._prepared.build_body(blank, [], profile))
        one = _measure(self._build_pack_body([blank]))
        item = _measure(self._build_pack_body([blank, blank])) - one
        encoding = alone - size_as_text(blank.messages, len(encode_json(blank)))
        return _Overhead(self._sampled_bytes / self._sampled + encoding, alone, one - item, item)

    def _find_effect(self, packed: float, packs: float) -> Effect:
        """Return the effect if this fraction of the rows is packed, and there are this many packs for each row."""
        requests = 1 - packed + packs
        if (overhead := self._overhead) is None:
            return Effect(requests)
        own_bytes = max(1.0, overhead.mean_request - packed * overhead.request)
        packed_bytes = own_bytes + packs * overhead.pack + packed * overhead.item
        return Effect(requests, packed_bytes / overhead.mean_request, packed * ITEM_TOKENS)

    def _build_pack_body(self, requests: list[Request]) -> Json:
        profile = primary_profile(self._prepared.config)
        return self._prepared.build_pack_body(pack_request(requests), len(requests), profile)


def _measure(body: Json) -> int:
    return size_as_text(body["messages"], len(encode_json(body)))
