"""How many tokens a request is likely to take, and how many it can."""

BYTES_PER_TOKEN = 4
TOKENS_PER_IMAGE = 1000
WORST_TOKENS_PER_IMAGE = 5000
# It counts 2,833 for an image and 5,667 for each of up to eight tiles.
TILE_HEAVY_MODEL, ITS_WORST_TOKENS_PER_IMAGE = "gpt-4o-mini", 48_169
# Room for a chat template, and for the text that a provider puts before ours.
HIDDEN_PROMPT_TOKENS = 256
ASSUMED_COMPLETION_TOKENS = 256


def likely_prompt_tokens(size: int, images: int = 0) -> int:
    return size // BYTES_PER_TOKEN + images * TOKENS_PER_IMAGE


def worst_prompt_tokens(size: int, images: int, model: str) -> int:
    """No tokenizer makes more than one token of a byte."""
    per_image = ITS_WORST_TOKENS_PER_IMAGE if TILE_HEAVY_MODEL in model else WORST_TOKENS_PER_IMAGE
    return size + images * per_image + HIDDEN_PROMPT_TOKENS
