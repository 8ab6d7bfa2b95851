"""What differs between providers, as data."""

from typing import NamedTuple
from urllib.parse import urlsplit, urlunsplit

from bulkgen.config.settings import JobConfig
from bulkgen.errors import JobError, suggest


class BatchTerms(NamedTuple):
    most_rows: int
    most_bytes: int
    # The share of the live price.
    factor: float


class Profile(NamedTuple):
    name: str
    base_url: str | None = None
    key_env: str | None = None
    key_optional: bool = False
    key_header: str = "Authorization"
    streams: bool = False
    needs_stream_options: bool = True
    max_tokens_field: str = "max_tokens"
    # "schema" takes a JSON Schema, "plain schema" only one with no bounds, "object" only promises JSON, and None
    # ignores the field.
    response_format: str | None = "schema"
    # Its model is shown a schema that goes as response_format. Elsewhere that may only constrain the text.
    shows_schema: bool = False
    # Elsewhere response_format leaves no way to call a tool, or is refused beside one.
    formats_beside_tools: bool = False
    # With tools, each of the assistant's messages must come back with its reasoning.
    needs_reasoning_back: bool = False
    seed_field: str = "seed"
    drops: tuple[str, ...] = ()
    # Given only where an unknown name silently falls back to another model.
    known_models: tuple[str, ...] = ()
    reports_cost: bool = False
    price_table: str | None = None
    # The dialect that it speaks.
    api: str = "chat"
    # None if it has no batch endpoint that we speak.
    batches: BatchTerms | None = None
    # It caches only what a request marks, for the models whose names start so. None if nothing is marked.
    marks_cache_for: str | None = None


# What Anthropic's Messages has no field for.
NOT_IN_MESSAGES = (
    "seed",
    "logprobs",
    "top_logprobs",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "verbosity",
    "n",
)
ANY_SERVER = Profile("custom", batches=BatchTerms(50_000, 200_000_000, 1.0))


_PROFILES = [
    Profile(
        "syntic",
        "https://app.syntic.ai/v1",
        "SYNTIC_API_KEY",
        needs_stream_options=False,
        response_format=None,
        drops=("response_format", "seed", "stop", "logprobs", "user"),
        known_models=("Amara S1.2", "Amara Quick"),
    ),
    Profile(
        "synaps",
        "https://www.synaps.chat/api/v1",
        "SYNAPS_API_KEY",
        streams=True,
        needs_stream_options=False,
        response_format=None,
        reports_cost=True,
    ),
    Profile(
        "openai",
        "https://api.openai.com/v1",
        "OPENAI_API_KEY",
        max_tokens_field="max_completion_tokens",
        shows_schema=True,
        formats_beside_tools=True,
        price_table="openai",
        batches=BatchTerms(50_000, 200_000_000, 0.5),
    ),
    Profile(
        "openrouter",
        "https://openrouter.ai/api/v1",
        "OPENROUTER_API_KEY",
        reports_cost=True,
        price_table="openrouter",
        marks_cache_for="anthropic/",
    ),
    Profile(
        "deepseek",
        "https://api.deepseek.com",
        "DEEPSEEK_API_KEY",
        response_format="object",
        needs_reasoning_back=True,
        price_table="deepseek",
    ),
    Profile(
        "groq",
        "https://api.groq.com/openai/v1",
        "GROQ_API_KEY",
        response_format="object",
        price_table="groq",
        batches=BatchTerms(50_000, 100_000_000, 0.5),
    ),
    Profile(
        "mistral",
        "https://api.mistral.ai/v1",
        "MISTRAL_API_KEY",
        needs_stream_options=False,
        shows_schema=True,
        seed_field="random_seed",
        price_table="mistral",
    ),
    Profile(
        "gemini",
        "https://generativelanguage.googleapis.com/v1beta/openai",
        "GEMINI_API_KEY",
        shows_schema=True,
        price_table="google",
    ),
    Profile(
        "anthropic",
        "https://api.anthropic.com/v1",
        "ANTHROPIC_API_KEY",
        response_format=None,
        drops=(
            "response_format",
            "seed",
            "logprobs",
            "user",
            "presence_penalty",
            "frequency_penalty",
            "logit_bias",
            "service_tier",
        ),
        price_table="anthropic",
        batches=BatchTerms(100_000, 256_000_000, 0.5),
    ),
    Profile(
        "azure",
        None,
        "AZURE_OPENAI_API_KEY",
        key_header="api-key",
        max_tokens_field="max_completion_tokens",
        shows_schema=True,
        formats_beside_tools=True,
        price_table="azure",
        batches=BatchTerms(100_000, 200_000_000, 0.5),
    ),
    Profile("ollama", "http://127.0.0.1:11434/v1"),
    Profile("llamacpp", "http://127.0.0.1:8080/v1", "LLAMA_API_KEY", key_optional=True),
    Profile("vllm", "http://127.0.0.1:8000/v1", "VLLM_API_KEY", key_optional=True),
]
PROFILES = {profile.name: profile for profile in _PROFILES}


def profile_of(config: JobConfig) -> Profile:
    """That of the top of the job, with its own address, key variable and streaming in it."""
    if config.connection.provider is None:
        if config.connection.base_url is None:
            raise JobError("The job names no provider. Set provider (such as --provider syntic), or base_url.")
        profile = ANY_SERVER
    elif config.connection.provider.lower() in PROFILES:
        profile = PROFILES[config.connection.provider.lower()]
    else:
        raise JobError(
            f'There is no provider "{config.connection.provider}". {suggest(config.connection.provider, PROFILES)}'
        )
    if config.connection.api_key_env:
        profile = profile._replace(key_env=config.connection.api_key_env, key_optional=False)
    profile = profile._replace(
        base_url=config.connection.base_url or profile.base_url,
        streams=profile.streams if config.connection.stream is None else config.connection.stream,
    )
    url_of(profile, "")
    is_anthropic = profile.name == "anthropic"
    needs_messages = is_anthropic and (
        config.batches.batch or (config.connection.prompt_cache and config.connection.api is None)
    )
    profile = speaking(profile, "messages" if needs_messages else config.connection.api or profile.api)
    return profile if config.connection.prompt_cache else profile._replace(marks_cache_for=None)


def speaking(profile: Profile, api: str) -> Profile:
    """The profile for another dialect than its usual one."""
    if api == profile.api or api == "chat":
        return profile._replace(api=api)
    if profile.name == "anthropic":
        return profile._replace(api=api, drops=NOT_IN_MESSAGES, response_format="plain schema", marks_cache_for="")
    marks_for = "" if profile.name == ANY_SERVER.name else profile.marks_cache_for
    drops = tuple(dict.fromkeys(profile.drops + NOT_IN_MESSAGES))
    return profile._replace(api=api, drops=drops, response_format=None, marks_cache_for=marks_for)


def require_batches(profile: Profile) -> BatchTerms:
    if profile.batches is None:
        names = ", ".join(name for name, each in PROFILES.items() if each.batches)
        raise JobError(f"batch does not work with {profile.name}. Remove it, or use {names}, or base_url alone.")
    return profile.batches


def url_of(profile: Profile, route: str) -> str:
    if profile.base_url is None:
        raise JobError(f"{profile.name} has no address of its own. Set base_url to your deployment's.")
    try:
        parts = urlsplit(profile.base_url.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise JobError('base_url must be a web address, such as "http://127.0.0.1:8080/v1".')
    if "@" in parts.netloc:
        raise JobError("base_url must not hold a name or password. Put the key in a variable, and set api_key_env.")
    base = parts.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/messages")
    return urlunsplit(parts._replace(path=base + route, fragment=""))
