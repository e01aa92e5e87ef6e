"""Guess the next tokens from earlier text. Names, arguments and answers are mostly copied from the prompt."""

import numpy as np

MAX_DRAFT = 8
_MAX_MATCH = 12


def look_up(tokens: np.ndarray, limit: int, *, min_match: int = 2) -> list[int]:
    """What followed the latest of the longest earlier matches of the text's end. A longer match guesses further."""
    last = len(tokens) - 1
    ends = np.flatnonzero(tokens[:last] == tokens[last])
    matched = 1
    while len(ends) and matched < min(_MAX_MATCH, last):
        longer = ends[ends >= matched]
        longer = longer[tokens[longer - matched] == tokens[last - matched]]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    if not len(ends) or matched < min_match:
        return []
    start = ends[-1] + 1
    return tokens[start : start + min(limit, MAX_DRAFT, matched - min_match + 1)].tolist()
