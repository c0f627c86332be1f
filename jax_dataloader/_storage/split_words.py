"""The words that name splits, and how they are found in a path."""

from __future__ import annotations

import re
from collections.abc import Iterable

_HELD_OUT = [f"{verb}{gap}out" for verb in ("hold", "held") for gap in ("", "-", "_")]
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", *_HELD_OUT), "test"),
    "trainval": "trainval",
}
_ANYWHERE = re.compile("|".join(sorted(SPLITS, key=len, reverse=True)))
_ALONE = re.compile(f"(?<![a-z])({_ANYWHERE.pattern})(?:set|data)?(?![a-z])")


def whole_words(text: str) -> frozenset[str]:
    return frozenset(_ALONE.findall(text))


def around_word(name: str) -> dict[str, str]:
    "Each word in a name, by the rest of it: `{'seg_*': 'train'}` for `seg_train`."
    found = _ANYWHERE.finditer(name)
    return {f"{name[: each.start()]}*{name[each.end() :]}": each[0] for each in found}


def twins(names: Iterable[str]) -> dict[str, str]:
    """The word of each name that differs from another only in its split, as `kddtest` does from
    `kddtrain`. `contest` and `test_tube` have no such twin."""
    alike: dict[str, dict[str, str]] = {}
    for name in names:
        for rest, word in around_word(name).items():
            alike.setdefault(rest, {})[name] = word
    paired = [each for each in alike.values() if len({SPLITS[word] for word in each.values()}) > 1]
    return {name: word for each in paired for name, word in each.items()}


def words_of(paths: list[str]) -> list[frozenset[str]]:
    "For each path in lower case, the words that stand alone, or else those that have a twin."
    letters = [re.findall("[a-z]+", path) for path in paths]
    joined = twins(sorted({run for runs in letters for run in runs if not whole_words(run)}))
    return [
        whole_words(path) or frozenset(joined[run] for run in runs if run in joined)
        for path, runs in zip(paths, letters)
    ]
