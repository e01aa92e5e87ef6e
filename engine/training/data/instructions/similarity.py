"""Find near-duplicate texts exactly, without comparing each with every other.

Two sets with a Jaccard similarity of t or more share one of the rarest |s| - ceil(t |s|) + 1 members of each. So
only those are indexed, and the phrases that most texts have lead to no comparison.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise

# Chinese and Japanese have no spaces, so each of their characters is a word.
_WORD = re.compile(r"[^\W\u3040-\u9fff]+|\w")


def word_pairs(text: str) -> set[str]:
    words = _WORD.findall(text.casefold())
    return {f"{first} {second}" for first, second in pairwise(words)} or {" ".join(words)}


def near_duplicates(texts: Sequence[str], threshold: float) -> dict[int, int]:
    """For each text that is at least `threshold` like an earlier one that is kept, its index and that one's."""
    counts = Counter(pair for text in texts for pair in word_pairs(text))
    holders: dict[str, list[int]] = defaultdict(list)
    found = {}
    for index, text in enumerate(texts):
        pairs = word_pairs(text)
        needed = math.ceil(threshold * len(pairs) - 1e-9)
        rarest = sorted(pairs, key=lambda pair: (counts[pair], pair))[: len(pairs) - needed + 1]
        shared = [pair for pair in rarest if counts[pair] > 1]
        for earlier in sorted({earlier for pair in shared for earlier in holders[pair]}):
            theirs = word_pairs(texts[earlier])
            if len(pairs & theirs) / len(pairs | theirs) >= threshold:
                found[index] = earlier
                break
        else:
            for pair in shared:
                holders[pair].append(index)
    return found
