"""The fields of a chat request that a job or a row may set by name."""

NUMBER_FIELDS = (
    "max_tokens",
    "max_completion_tokens",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "top_logprobs",
)
JSON_FIELDS = ("tools", "tool_choice", "response_format", "stop", "logit_bias", "logprobs", "parallel_tool_calls")
CHAT_FIELDS = ("model", "user", "reasoning_effort", "verbosity", "service_tier", *NUMBER_FIELDS, *JSON_FIELDS)

MAX_TOKENS_FIELDS = ("max_tokens", "max_completion_tokens")
