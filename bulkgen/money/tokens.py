"""How many tokens a request is likely to take, and how many it can."""

BYTES_PER_TOKEN = 4
TOKENS_PER_IMAGE = 1000
WORST_TOKENS_PER_IMAGE = 5000
# Room for a chat template, and for the text that a provider puts before ours.
HIDDEN_PROMPT_TOKENS = 256
ASSUMED_COMPLETION_TOKENS = 256


def likely_prompt_tokens(size: int, images: int = 0) -> int:
    return size // BYTES_PER_TOKEN + images * TOKENS_PER_IMAGE


def worst_prompt_tokens(size: int, images: int) -> int:
    """No tokenizer makes more than one token of a byte."""
    return size + images * WORST_TOKENS_PER_IMAGE + HIDDEN_PROMPT_TOKENS
