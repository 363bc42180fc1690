"""The stated limits on what a run stores, and the text that fits in them."""

NAME_CHARACTERS = 200
PARAMS_BYTES = 256 * 1024
COUNTERS = 100
ERROR_CHARACTERS = 16_000
LABEL_CHARACTERS = 1_000
FAILED_ROWS = 10_000
BATCH_ROWS = 10_000
LOG_CHARACTERS = 8_000
LOG_CHARACTERS_A_LINE = 200  # a longer message counts for several of a run's lines


def storable(text: str, limit: int) -> str:
    """Text that every database accepts. A long one keeps its start and its end."""
    text = text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
    if len(text) <= limit:
        return text
    half = limit // 2 - 20
    return f"{text[:half]} [{len(text) - 2 * half} characters cut] {text[-half:]}"
