"""The differences between providers, as data. Supporting another provider means adding a `Profile` to the table."""

from typing import NamedTuple
from urllib.parse import urlsplit, urlunsplit

from bulkgen.config.secrets import NO_KEY
from bulkgen.config.settings import JobConfig, KeyFile
from bulkgen.config.variables import require_expanded
from bulkgen.errors import JobError, option_name, suggest

# These are the chat completion parameters that Anthropic's Messages API has no equivalent for.
CHAT_ONLY_PARAMS = (
    "seed",
    "logprobs",
    "top_logprobs",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "verbosity",
    "n",
)
# A batch refuses these parameters of each dialect, so they are left out of its requests.
LIVE_ONLY_PARAMS = {"chat": ("stream", "stream_options"), "messages": ("stream", "speed", "fallbacks")}

# Synaps passes on only these fields.
SYNAPS_PARAMS = (
    "model", "messages", "stream", "max_tokens", "temperature", "top_p", "stop", "seed", "frequency_penalty",
    "presence_penalty", "tools", "tool_choice", "response_format", "reasoning", "modalities",
)  # fmt: skip
MESSAGES_TOOL_ID_PATTERN = "[A-Za-z0-9_-]+"


class BatchLimits(NamedTuple):
    """The size limits and the price of a provider's batches."""

    max_rows: int
    max_bytes: int
    # The live price is multiplied by this, for a model that has no batch prices of its own.
    price_factor: float
    # Uploads are given this lifetime. Azure holds only 500 files that have none.
    upload_expiry_s: int | None = None


class Profile(NamedTuple):
    """A provider's address, authentication and capabilities."""

    name: str
    base_url: str | None = None
    # This is the name of the environment variable that holds the API key, or the file that does.
    key_env: str | KeyFile | None = None
    key_optional: bool = False
    key_header: str = "Authorization"
    streams: bool = False
    # Whether a stream includes its usage only if `stream_options` asks for it.
    needs_stream_options: bool = True
    max_tokens_field: str = "max_tokens"
    # "schema" accepts a JSON Schema, "plain schema" accepts only one without constraints on values, "object" only
    # guarantees valid JSON, and None means that the provider ignores the field.
    response_format: str | None = "schema"
    # Whether the model is shown the schema in `response_format`. Other providers may use it only to constrain decoding.
    model_sees_schema: bool = False
    # Whether `response_format` works in a request with tools. Other providers reject it, or leave the model no way to
    # call a tool.
    supports_format_with_tools: bool = False
    # Whether every assistant message of a conversation with tools must be sent back with its reasoning.
    requires_reasoning_history: bool = False
    seed_field: str = "seed"
    # These request parameters have no effect at this provider.
    ignored_params: tuple[str, ...] = ()
    # Models are listed only for a provider that silently falls back to another model when it gets an unknown name.
    known_models: tuple[str, ...] = ()
    reports_cost: bool = False
    # This is the provider's id in the genai-prices package.
    price_table: str | None = None
    # This is the name of the dialect: "chat" or "messages".
    api: str = "chat"
    # This is None if the provider has no batch API that bulkgen supports.
    batches: BatchLimits | None = None
    # Models whose names have this prefix cache a prompt only at `cache_control` breakpoints. None means to add none.
    cache_control_model_prefix: str | None = None
    # From this version on, GPT models are told which parts of a prompt to cache.
    explicit_cache_from: tuple[int, int] | None = None
    # From this version on, GPT models take function tools only with the reasoning effort "none".
    tools_forbid_reasoning_from: tuple[int, int] | None = None
    # If this is set, the provider silently drops every other request parameter.
    accepted_params: tuple[str, ...] | None = None
    # Whether `reasoning_effort` must be sent as `reasoning.effort`.
    nests_reasoning_effort: bool = False
    # The id of a tool call that is sent back must match this regular expression.
    tool_id_pattern: str = r"\S+"
    # Whether the provider's list of models has their prices.
    lists_prices: bool = False
    # The published limit on the requests per minute for one key. Only estimates use it, as a gateway may allow more.
    published_rpm: int | None = None
    # The provider cuts off any call after this many seconds.
    max_call_s: float | None = None
    # The limit that the provider applies to a request without max_tokens, or 0 if that is left to the model.
    default_max_tokens: int = 0


# This profile is used when a job sets base_url and no provider.
CUSTOM_PROFILE = Profile("custom", batches=BatchLimits(50_000, 200_000_000, 1.0))
_PROFILES = [
    Profile(
        "syntic",
        "https://app.syntic.ai/v1",
        "SYNTIC_API_KEY",
        needs_stream_options=False,
        response_format=None,
        ignored_params=("response_format", "seed", "stop", "logprobs", "user"),
        known_models=("Amara S1.2", "Amara Quick"),
    ),
    Profile(
        "synaps",
        "https://www.synaps.chat/api/v1",
        "SYNAPS_API_KEY",
        streams=True,
        needs_stream_options=False,
        reports_cost=True,
        cache_control_model_prefix="anthropic/",
        accepted_params=SYNAPS_PARAMS,
        nests_reasoning_effort=True,
        lists_prices=True,
        published_rpm=60,
        max_call_s=60,
        default_max_tokens=4096,
    ),
    Profile(
        "openai",
        "https://api.openai.com/v1",
        "OPENAI_API_KEY",
        max_tokens_field="max_completion_tokens",
        model_sees_schema=True,
        supports_format_with_tools=True,
        price_table="openai",
        explicit_cache_from=(5, 6),
        tools_forbid_reasoning_from=(5, 6),
        batches=BatchLimits(50_000, 200_000_000, 0.5),
    ),
    Profile(
        "openrouter",
        "https://openrouter.ai/api/v1",
        "OPENROUTER_API_KEY",
        reports_cost=True,
        price_table="openrouter",
        cache_control_model_prefix="anthropic/",
    ),
    Profile(
        "deepseek",
        "https://api.deepseek.com",
        "DEEPSEEK_API_KEY",
        response_format="object",
        requires_reasoning_history=True,
        price_table="deepseek",
    ),
    Profile(
        "groq",
        "https://api.groq.com/openai/v1",
        "GROQ_API_KEY",
        response_format="object",
        price_table="groq",
        batches=BatchLimits(50_000, 100_000_000, 0.5),
    ),
    Profile(
        "mistral",
        "https://api.mistral.ai/v1",
        "MISTRAL_API_KEY",
        needs_stream_options=False,
        model_sees_schema=True,
        seed_field="random_seed",
        price_table="mistral",
        tool_id_pattern="[A-Za-z0-9]{9}",
    ),
    Profile(
        "gemini",
        "https://generativelanguage.googleapis.com/v1beta/openai",
        "GEMINI_API_KEY",
        model_sees_schema=True,
        price_table="google",
    ),
    Profile(
        "anthropic",
        "https://api.anthropic.com/v1",
        "ANTHROPIC_API_KEY",
        response_format=None,
        ignored_params=(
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
        batches=BatchLimits(100_000, 256_000_000, 0.5),
    ),
    Profile(
        "azure",
        None,
        "AZURE_OPENAI_API_KEY",
        key_header="api-key",
        max_tokens_field="max_completion_tokens",
        model_sees_schema=True,
        supports_format_with_tools=True,
        price_table="azure",
        batches=BatchLimits(100_000, 200_000_000, 0.5, upload_expiry_s=30 * 86_400),
    ),
    Profile("ollama", "http://127.0.0.1:11434/v1"),
    Profile("llamacpp", "http://127.0.0.1:8080/v1", "LLAMA_API_KEY", key_optional=True),
    Profile("vllm", "http://127.0.0.1:8000/v1", "VLLM_API_KEY", key_optional=True),
]
PROFILES = {profile.name: profile for profile in _PROFILES}


def resolve_profile(config: JobConfig) -> Profile:
    """Return the profile of the job's top-level provider, with the job's address, key variable and dialect applied."""
    connection = config.connection
    require_expanded(connection.base_url)
    if connection.provider is None:
        if connection.base_url is None:
            example = option_name("provider", "syntic")
            raise JobError(f"The job names no provider. Set provider (such as {example}), or base_url.")
        profile = CUSTOM_PROFILE
    elif connection.provider.lower() in PROFILES:
        profile = PROFILES[connection.provider.lower()]
    else:
        raise JobError(f'There is no provider "{connection.provider}". {suggest(connection.provider, PROFILES)}')
    if connection.api_key_env == NO_KEY:
        profile = profile._replace(key_env=None)
    elif connection.api_key_env:
        profile = profile._replace(key_env=connection.api_key_env, key_optional=False)
    if connection.base_url:
        profile = profile._replace(base_url=connection.base_url)
    if connection.stream is not None:
        profile = profile._replace(streams=connection.stream)
    build_url(profile, "")  # This raises if the address is missing or invalid.

    api = connection.api or profile.api
    # Anthropic offers batches and prompt caching only in its Messages API.
    if profile.name == "anthropic" and (config.batches.batch or (connection.prompt_cache and connection.api is None)):
        api = "messages"
    profile = with_dialect(profile, api)
    return profile if connection.prompt_cache else profile._replace(cache_control_model_prefix=None)


def with_dialect(profile: Profile, api: str) -> Profile:
    """Return the profile with the capabilities that the provider has in the given dialect."""
    if api == profile.api or api == "chat":
        return profile._replace(api=api)
    profile = profile._replace(
        explicit_cache_from=None,
        tools_forbid_reasoning_from=None,
        nests_reasoning_effort=False,
        tool_id_pattern=MESSAGES_TOOL_ID_PATTERN,
    )
    if profile.name == "anthropic":
        return profile._replace(
            api=api, ignored_params=CHAT_ONLY_PARAMS, response_format="plain schema", cache_control_model_prefix=""
        )
    model_prefix = "" if profile.name == CUSTOM_PROFILE.name else profile.cache_control_model_prefix
    ignored = tuple(dict.fromkeys(profile.ignored_params + CHAT_ONLY_PARAMS))
    return profile._replace(
        api=api, ignored_params=ignored, response_format=None, cache_control_model_prefix=model_prefix
    )


def require_batches(profile: Profile) -> BatchLimits:
    """Return the provider's batch limits, or raise JobError if it has no batch API."""
    if profile.batches is None:
        names = ", ".join(name for name, candidate in PROFILES.items() if candidate.batches)
        raise JobError(f"batch does not work with {profile.name}. Remove it, or use {names}, or base_url alone.")
    return profile.batches


def build_url(profile: Profile, route: str) -> str:
    """Append a route to the profile's base URL, keeping its query. Raise JobError if the base URL is unusable."""
    if profile.base_url is None:
        raise JobError(f"{profile.name} has no address of its own. Set base_url to your deployment's.")
    try:
        parts = urlsplit(profile.base_url.strip())
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise JobError('base_url must be a web address, such as "http://127.0.0.1:8080/v1".')
    if "@" in parts.netloc:
        raise JobError("base_url must not hold a name or password. Put the key in a variable, and set api_key_env.")
    # The user may have given the full URL of a route as the base URL.
    base_path = parts.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/messages")
    return urlunsplit(parts._replace(path=base_path + route, fragment=""))
