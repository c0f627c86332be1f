"""Find the assistant's turns in the text that a chat template writes, without markers in it.

A turn starts where the text of the turns before it ends, with the generation prompt. It ends where
the text ends that has it as the last turn. Both texts must be the start of the whole chat's:

    before it   <user>Hi<end><assistant>
    with it     <user>Hi<end><assistant>Hello<end>
    whole       <user>Hi<end><assistant>Hello<end><user>Bye<end>...
    learnt                              ^^^^^^^^^^
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any, TypeAlias, cast

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.failures import Misuse
from jax_dataloader._base.runs import common_start

Span: TypeAlias = tuple[int, int]  # of characters


_REASONING = frozenset({"reasoning_content", "reasoning", "thinking"})


def _has_null(value: object) -> bool:
    if isinstance(value, Mapping):
        return any(each is None or _has_null(each) for each in value.values())
    return isinstance(value, list | np.ndarray) and any(map(_has_null, value))


def _check_turn(number: int, turn: Mapping[str, Any]) -> None:
    if turn["role"] in ("model", "gpt", "bot"):
        raise Misuse(
            f"Turn {number} has the role {turn['role']!r}, but only 'assistant' is learnt. Rename "
            "the role in a map."
        )
    if turn.get("tool_responses") is not None:
        raise Misuse(
            f"Turn {number} holds 'tool_responses', which would be learnt with it. Give each result "
            "a turn of its own, with the role 'tool'."
        )
    calls = turn.get("tool_calls")
    for call in () if calls is None else calls:
        if _has_null((call.get("function") or call).get("arguments")):
            raise Misuse(
                f"A tool call of turn {number} has a null argument. Parquet gives each call the "
                "arguments of all calls, as nulls, which would be learnt. Drop them in a map. If "
                "the null is meant, give the arguments as JSON text."
            )


def as_turns(messages: Any, name: str) -> list[dict[str, Any]]:
    "Arrow gives each turn the keys of all turns, with `None` where it has no value."
    is_chat = isinstance(messages, list | tuple | np.ndarray) and len(messages)
    if not (is_chat and all(isinstance(turn, Mapping) and "role" in turn for turn in messages)):
        raise ValueError(
            f"Field {name!r} must be a list of turns such as {{'role': 'user', 'content': 'Hi'}}, "
            f"but is {messages!r:.80}. Convert it in a map."
        )
    for number, turn in enumerate(messages):
        _check_turn(number, turn)
    return [
        {key: value for key, value in turn.items() if value is not None or key == "content"}
        for turn in messages
    ]


def as_tools(tools: Any) -> list[Any] | None:
    "Datasets often store them as JSON, since their parameters differ."
    if isinstance(tools, str):
        tools = json.loads(tools or "null")
    return None if tools is None else list(tools)


def as_variables(given: Any) -> dict[str, Any]:
    "A row's `chat_template_kwargs`. Arrow gives it the keys of all rows, with `None` for no value."
    if isinstance(given, str):
        given = json.loads(given or "null")
    if not isinstance(given, Mapping | None):
        raise ValueError(
            f"Field 'chat_template_kwargs' must be a dict, but is {given!r:.80}. Convert it in a map."
        )
    return {
        name: value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        for name, value in (given or {}).items()
        if value is not None
    }


def _difference(part: str, whole: str) -> str:
    same = common_start(part, whole)
    return f"{part[same:][:40]!r} becomes {whole[same:][:40]!r}"


class Chat:
    def __init__(
        self,
        tokenizer: Any,
        turns: list[dict[str, Any]],
        tools: list[Any] | None,
        variables: Mapping[str, Any],
    ) -> None:
        self.tokenizer = tokenizer
        self.turns = turns
        self.tools = tools
        self.variables = variables
        self.text = self._written(len(turns))
        self.answers = [i for i, turn in enumerate(turns) if turn["role"] == "assistant"]

    def _written(self, count: int, prompt: bool = False) -> str:
        "The text of the first turns."
        text = self.tokenizer.apply_chat_template(
            self.turns[:count],
            tools=self.tools,
            add_generation_prompt=prompt,
            tokenize=False,
            **self.variables,
        )
        return cast(str, text)

    def _unclosed(self, number: int, text: str) -> str:
        """Without an end token that closes the whole chat, where a generation prompt would take its
        place. One that stands in for the turn's own end token stays."""
        end = self.tokenizer.eos_token or ""
        if not (number and end and text.endswith(end)):
            return text
        before = self._written(number).removesuffix(end)
        header = self._written(number, prompt=True).removeprefix(before)
        body = text.removesuffix(end)
        return body if self._written(number + 1, prompt=True) == body + header else text

    def _through(self, number: int) -> str:
        "The text up to the end of a turn."
        if number == len(self.turns) - 1:
            return self.text
        text = self._written(number + 1)
        if not self.text.startswith(text):
            text = self._unclosed(number, text)
        if self.text.startswith(text):
            return text
        fix = "Pass learn='last', to learn only each chat's last answer"
        if number == self.answers[-1]:
            fix = "End each chat with the answer to learn, in a map"
        raise Misuse(
            f"The chat template rewrites earlier turns when more follow turn {number}: "
            f"{_difference(text, self.text)}. {fix}."
        )

    def _before(self, number: int, through: str) -> str:
        "The text up to the start of a turn's content."
        if number:
            return self._written(number, prompt=True)
        # No template writes an empty chat, so the generation prompt is looked for.
        prompted = self._written(1, prompt=True)
        header = prompted[common_start(prompted, through) :]
        if not header or through.count(header) != 1:
            raise Misuse(
                "The chat starts with the assistant's turn, and the template doesn't show where "
                "its content starts. Put a system or user turn before it, or drop it."
            )
        return through[: through.index(header) + len(header)]

    def _check_content(self, number: int, through: str) -> None:
        "Templates for pictures write only lists of parts, and drop plain text without a word."
        turn = self.turns[number]
        content = turn.get("content")
        words = content.split() if isinstance(content, str) and "tool_calls" not in turn else []
        if words and not any(word in through for word in words):
            raise Misuse(
                f"The chat template leaves out the content of turn {number}, {content!r:.40}. It may "
                "need a list of parts: [{'type': 'text', 'text': ...}]."
            )

    def _check_header(self, number: int, before: str, answer: str) -> None:
        "A template that never writes the generation prompt, or always does, would teach a header."
        turn = self.turns[number]
        content = turn.get("content")
        if not (number and isinstance(content, str) and content.strip()):
            return
        head, found, tail = answer.partition(content.strip())
        has_next_header = "assistant" in tail.lower() and "tool_calls" not in turn
        has_header = head.strip() and _REASONING.isdisjoint(turn)
        if not (found and (has_header or has_next_header)):
            return
        if before == self._written(number) and (has_next_header or self._never_prompts()):
            raise Misuse(
                "The chat template ignores add_generation_prompt, so it doesn't show what is a "
                f"header in {answer[:80]!r}. Have it write the assistant's header at its end only "
                "`if add_generation_prompt`."
            )

    def _never_prompts(self) -> bool:
        "After a tool's result, some templates rightly go on with no new header."
        count = next((i for i in self.answers if i), 1)
        return self._written(count) == self._written(count, prompt=True)

    @cached_property
    def _has_no_end_token(self) -> bool:
        "Some models, such as GLM, stop at the next turn's header, which is no part of their answer."
        turn = self.turns[self.answers[-1]]
        content = turn.get("content")
        if not (isinstance(content, str) and content.strip()) or "tool_calls" in turn:
            return False
        return self._written(self.answers[-1] + 1).rstrip().endswith(content.strip())

    def _advice(self, number: int, through: str) -> str:
        system = [turn.get("content") for turn in self.turns if turn["role"] == "system"]
        if any(isinstance(text, str) and text.strip() not in through for text in system):
            return "It drops the system turn, so put that text into the first user turn."
        markers = (
            "template with {% generation %} markers, such as TRL's, with "
            "apply_chat_template(..., return_assistant_tokens_mask=True)."
        )
        if _REASONING.isdisjoint(self.turns[number]):
            return f"If the template reads a turn's 'reasoning_content', give it one. Or use a {markers}"
        return f"Use a {markers}"

    def span(self, number: int) -> Span:
        through = self._through(number)
        before = self._before(number, through)
        if not through.startswith(before):
            raise Misuse(
                f"The chat template writes turn {number} otherwise than it prompts for it: "
                f"{_difference(before, through)}. So it isn't clear where the answer starts. "
                f"{self._advice(number, through)}"
            )
        if number < len(self.turns) - 1 and self._has_no_end_token:
            raise Misuse(
                f"The chat template writes no end token after turn {number}, so the model wouldn't "
                "learn to stop there. End each chat with an answer and pass learn='last', or use a "
                "template that has the token within the turn, such as TRL's for training."
            )
        self._check_content(number, through)
        self._check_header(number, before, through[len(before) :])
        return len(before), len(through)

    def _tokens_before(self, place: int, tokens: list[int]) -> int:
        start = self.tokenizer(self.text[:place], add_special_tokens=False)["input_ids"]
        if start != tokens[: len(start)]:
            raise Misuse(
                f"A token spans the border of a turn, before {self.text[place:][:20]!r}, and the "
                "tokenizer doesn't say where its tokens lie. Load a fast one."
            )
        return len(start)

    def tokens(self, spans: list[Span]) -> tuple[Array, Array]:
        "The tokens, and a mask with 1 for each that has some character of the spans."
        if getattr(self.tokenizer, "is_fast", False):
            found = self.tokenizer(self.text, add_special_tokens=False, return_offsets_mapping=True)
            starts, ends = np.array(found["offset_mapping"]).reshape(-1, 2).T
            learnt = [(ends > start) & ((starts < end) | (ends == end)) for start, end in spans]
        else:
            found = self.tokenizer(self.text, add_special_tokens=False)
            learnt = [
                slice(*(self._tokens_before(place, found["input_ids"]) for place in span))
                for span in spans
            ]
        mask = np.zeros(len(found["input_ids"]), np.int8)
        for places in learnt:
            mask[places] = 1
        return np.array(found["input_ids"], np.int32), mask
