"""What differs between providers, as data."""

from typing import NamedTuple
from urllib.parse import urlsplit, urlunsplit

from bulkgen.errors import JobError, suggest
from bulkgen.job.settings import Job


class Profile(NamedTuple):
    name: str
    base_url: str | None = None
    key_env: str | None = None
    key_optional: bool = False
    key_header: str = "Authorization"
    streams: bool = False
    needs_stream_options: bool = True
    max_tokens_field: str = "max_tokens"
    # "schema" takes a JSON Schema, "object" only promises JSON, and None ignores the field.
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
    ),
    Profile(
        "openrouter", "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY", reports_cost=True, price_table="openrouter"
    ),
    Profile(
        "deepseek",
        "https://api.deepseek.com",
        "DEEPSEEK_API_KEY",
        response_format="object",
        needs_reasoning_back=True,
        price_table="deepseek",
    ),
    Profile("groq", "https://api.groq.com/openai/v1", "GROQ_API_KEY", response_format="object", price_table="groq"),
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
    ),
    Profile("ollama", "http://127.0.0.1:11434/v1"),
    Profile("llamacpp", "http://127.0.0.1:8080/v1", "LLAMA_API_KEY", key_optional=True),
    Profile("vllm", "http://127.0.0.1:8000/v1", "VLLM_API_KEY", key_optional=True),
]
PROFILES = {profile.name: profile for profile in _PROFILES}


def profile_for(job: Job) -> Profile:
    """The job's profile, with the job's own address, key variable and streaming in it."""
    if job.provider is None:
        if job.base_url is None:
            raise JobError("The job names no provider. Set provider (such as --provider syntic), or base_url.")
        profile = Profile("custom")
    elif job.provider.lower() in PROFILES:
        profile = PROFILES[job.provider.lower()]
    else:
        raise JobError(f'There is no provider "{job.provider}". {suggest(job.provider, PROFILES)}')
    if job.api_key_env:
        profile = profile._replace(key_env=job.api_key_env, key_optional=False)
    profile = profile._replace(
        base_url=job.base_url or profile.base_url, streams=profile.streams if job.stream is None else job.stream
    )
    url_of(profile, "")
    return profile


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
    base = parts.path.rstrip("/").removesuffix("/chat/completions")
    return urlunsplit(parts._replace(path=base + route, fragment=""))


class Access(NamedTuple):
    """A provider, and the key that opens it."""

    profile: Profile
    key: str | None
