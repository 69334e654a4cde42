"""Tokenization of text by hashing its words, which needs no vocabulary."""

import functools
import re
import zlib
from typing import Any

import numpy as np

TOKEN_COUNT = 2**16  # including the padding token, 0
MAX_WORD_COUNT = 256  # of one text field
_WORD_PATTERN = re.compile(r"\w+|[^\w\s]")  # a punctuation mark is a word


def tokenize_text(text: Any, word_count: int) -> np.ndarray:
    """Return the first `word_count` tokens of `text`, padded with 0, as a read-only int32 array.

    The tokens are part of the stored format, because saved weights are indexed by them.

    Raises:
        TypeError: If `text` is not a string.
    """
    if not isinstance(text, str):
        raise TypeError(f"expected a string, not {text!r:.80}")
    return _tokenize_string(text, word_count)


@functools.lru_cache(2**12)
def _tokenize_string(text: str, word_count: int) -> np.ndarray:
    words = _WORD_PATTERN.findall(text.lower())[:word_count]
    tokens = np.zeros(word_count, np.int32)
    tokens[: len(words)] = [
        zlib.crc32(word.encode(errors="replace")) % (TOKEN_COUNT - 1) + 1 for word in words
    ]
    tokens.flags.writeable = False
    return tokens
