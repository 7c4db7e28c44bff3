"""Turns a row into a language model's tokens, and marks those that are trained on.

A row is {"messages", "tools"}, {"prompt", "completion"} or {"text"}. Few chat templates say which
of their text is an answer. So each answer is found as what the template writes after the prompt
that the model would be given at that turn.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from itertools import groupby
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .arrays import Array
from .files import FormatError

Row = dict[str, Any]
Message = dict[str, Any]

# The bits of a token's mark. A row has several sequences if its template rewrites earlier turns.
TRAINED, BEGINS = 1, 2
# It stands for an answer, to see what a template writes around one.
_PLACEHOLDER = "Zqx7answer"
# Room for special tokens, and for a piece that tokenises otherwise on its own.
_SPARE_TOKENS = 4


class BadRow(FormatError):
    """One row cannot be used. The text goes after the row's line number."""


class TooLong(BadRow):
    def __init__(self, tokens: int, most: int) -> None:
        super().__init__(f"it has {tokens:,} tokens, so its answer would be cut at {most:,}")
        self.tokens = tokens


class NoTemplate(FormatError):
    """The row is a conversation, and the model does not say how one is written."""


class Encoded(NamedTuple):
    tokens: Array
    marks: Array

    @property
    def trained(self) -> int:
        return int(np.count_nonzero(self.marks & TRAINED))

    def sequences(self) -> list[Encoded]:
        starts = np.flatnonzero(self.marks & BEGINS)[1:]
        return [*map(Encoded, np.split(self.tokens, starts), np.split(self.marks, starts))]


def load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def context_length(config: Any, tokenizer: Any) -> int:
    """Return the most tokens that a model takes. Either of the two may not say."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    return int(min(positions or 2**31, tokenizer.model_max_length))


def encode_text(tokenizer: Any, text: str, max_length: int) -> Encoded:
    """Tokenise a classifier's input, of which the end is cut off if it is too long."""
    tokens = tokenizer(text, truncation=True, max_length=max_length)["input_ids"]
    # A tokenizer that adds no special tokens makes nothing of an empty text.
    return _marked(tokens or [tokenizer.eos_token_id], np.zeros(max(len(tokens), 1), bool))


class Encoder:
    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self.tokenizer, self.max_length = tokenizer, max_length
        added = tokenizer.added_tokens_decoder.values()
        special = {each.content for each in added if each.special} - {tokenizer.unk_token}
        special |= {tokenizer.eos_token} - {None}
        longest_first = sorted(special, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self.has_template = bool(tokenizer.chat_template)
        # The token by which an answer ends. It need not be the one by which a document does.
        self.end: str = self._end_of_turn() or tokenizer.eos_token
        if not self.end:
            raise FormatError("the model has no end token, so it could not learn to stop")

    @property
    def stop_tokens(self) -> list[int]:
        ends = self.tokenizer.convert_tokens_to_ids(self.end), self.tokenizer.eos_token_id
        return [each for each in dict.fromkeys(ends) if each is not None]

    def encode(self, row: Row) -> Encoded:
        if "text" in row:
            encoded = self._document(row["text"], row.get("continues", False))
        elif "prompt" in row and not self.has_template:
            self._refuse_special(row["completion"])
            prompt = self.prompt(row)
            tokens = [*prompt, *self._plain(row["completion"]), self.tokenizer.eos_token_id]
            encoded = self._limited(_marked(tokens, np.arange(len(tokens)) >= len(prompt)))
        else:
            sequences = list(self._sequences(self._messages(row), row.get("tools")))
            encoded = Encoded(*map(np.concatenate, zip(*reversed(sequences), strict=True)))
        if not encoded.trained:
            raise BadRow("it has no token to train on")
        return encoded

    def pieces(self, row: Row) -> Iterator[Row]:
        """Yield a long document in pieces that fit, and any other row as it is."""
        text, size = row.get("text", ""), max(self.max_length - _SPARE_TOKENS, 2)
        if len(text.encode()) <= size:
            yield row
            return
        offsets = self._with_offsets(text)[1]
        count = -(-len(offsets) // size)
        cuts = [offsets[len(offsets) * at // count][0] for at in range(1, count)]
        for start, stop in zip([0, *cuts], [*cuts, None], strict=True):
            yield {"text": text[start:stop], **({"continues": True} if stop else {})}

    def prompt(self, row: Row) -> list[int]:
        """Return the tokens that the model is to go on from. The row has no last answer."""
        if "text" in row or ("prompt" in row and not self.has_template):
            return self._with_start(row.get("text") or row["prompt"])
        messages = self._messages(row)
        text = self._render(messages, row.get("tools"), opens_answer=True)
        _require_present(messages, row.get("tools"), text)
        return self._plain(text)

    def shown(self, encoded: Encoded) -> str:
        """Return a row as the model sees it, with each trained part between ⟦ and ⟧."""
        parts = []
        for sequence in encoded.sequences():
            pairs = zip(sequence.tokens.tolist(), (sequence.marks & TRAINED).tolist(), strict=True)
            for is_trained, run in groupby(pairs, key=lambda pair: pair[1]):
                text = self.tokenizer.decode([token for token, _ in run])
                parts.append(f"⟦{text}⟧" if is_trained else text)
            parts.append("\n")
        return "".join(parts[:-1])

    def _document(self, text: str, continues: bool) -> Encoded:
        # People apply the template, or add the end token, themselves.
        has_end = text.rstrip().endswith((self.end, self.tokenizer.eos_token or self.end))
        tokens = self._with_start(text.rstrip() if has_end else text)
        if not (has_end or continues):
            tokens.append(self.stop_tokens[-1])
        return self._limited(_marked(tokens, np.ones(len(tokens), bool)))

    def _with_start(self, text: str) -> list[int]:
        """Tokenise a text that has no template, with the start token if the model takes one."""
        tokens, start = self._plain(text), self.tokenizer.bos_token_id
        takes_start = start is not None and self.tokenizer("a")["input_ids"][0] == start
        return [start, *tokens] if takes_start and tokens[:1] != [start] else tokens

    def _messages(self, row: Row) -> list[Message]:
        if not self.has_template:
            raise NoTemplate
        turns = ("user", "prompt"), ("assistant", "completion")
        pair = [{"role": role, "content": row[key].strip()} for role, key in turns if key in row]
        messages: list[Message] = row.get("messages") or pair
        for message in messages:
            self._refuse_special(message["content"])
        return messages

    def _refuse_special(self, text: str) -> None:
        if found := self._special.search(text):
            raise BadRow(
                f"its text holds {found[0]}, which the model would take for its own special "
                "token. Remove that: the template and the end token are added for you"
            )

    def _sequences(self, messages: list[Message], tools: Any) -> Iterator[Encoded]:
        """Yield the sequences that train each answer after its own prompt, the last one first."""
        answers = [
            at
            for at, each in enumerate(messages)
            if at and each["role"] == "assistant" and each.get("weight", 1)
        ]
        if not answers:
            raise BadRow("it has no answer to a prompt, so it has no token to train on")
        whole, tokens, offsets, trained = "", list[int](), np.empty((0, 2)), np.empty(0, bool)
        for at in reversed(answers):
            text, start = self._turn(messages[: at + 1], tools)
            if not whole.startswith(text):
                if whole:
                    yield _marked(tokens, trained)
                tokens, pairs = self._with_offsets(whole := text)
                if len(tokens) > self.max_length:
                    raise TooLong(len(tokens), self.max_length)
                offsets, trained = np.array(pairs), np.zeros(len(tokens), bool)
            trained |= (offsets[:, 1] > start) & (offsets[:, 0] < len(text))
        yield _marked(tokens, trained)

    def _turn(self, messages: list[Message], tools: Any) -> tuple[str, int]:
        """Return the text up to the end of the last message, and where that answer starts in it."""
        *before, answer = messages
        prompt = self._render(before, tools, opens_answer=True)
        text, start = self._render(messages, tools), len(prompt)
        _require_present(before, tools, prompt)
        if not text.startswith(prompt):
            text, start = self._joined(before, tools, prompt, text)
        written = text[start:]
        calls = [call["function"]["name"] for call in answer.get("tool_calls", ())]
        if not all(name in written for name in calls):
            raise BadRow("the model's chat template leaves its tool calls out")
        # Some templates set the reasoning apart, and some drop a remark beside a tool call.
        said = answer["content"].rpartition("</think>")[2]
        if not calls and not _is_in(said, written):
            raise BadRow("the model's chat template leaves its answer out")
        if self.end in written:
            return text[: text.index(self.end, start) + len(self.end)], start
        # A tool call may have an end token of its own.
        last = [found.end() for found in self._special.finditer(written)][-1:]
        has_end = bool(calls) and last == [len(written.rstrip())]
        return text.rstrip() + ("" if has_end else self.end), start

    def _joined(self, before: list[Message], tools: Any, prompt: str, text: str) -> tuple[str, int]:
        """Find the answer where a template writes its prompt otherwise once it is answered."""
        shared = commonprefix([prompt, text])  # noqa: RUF071
        if shared.startswith(self._render(before, tools)):
            # Only the opening differs, as when the prompt begins a reasoning that the row lacks.
            return text, len(shared.removesuffix("<"))
        marked = self._render([*before, {"role": "assistant", "content": _PLACEHOLDER}], tools)
        opening = commonprefix([marked.rpartition(_PLACEHOLDER)[0].rstrip(" "), text])  # noqa: RUF071
        return prompt + text[len(opening) :], len(prompt)

    def _end_of_turn(self) -> str | None:
        if not self.has_template:
            return None
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _PLACEHOLDER}]
        found = self._special.search(self._render(turns, None).rpartition(_PLACEHOLDER)[2])
        return found[0] if found else None

    def _render(self, messages: list[Message], tools: Any, opens_answer: bool = False) -> str:
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    messages, tools=tools, tokenize=False, add_generation_prompt=opens_answer
                )
            )
        # A template is a program, and may raise anything.
        except Exception as error:
            raise BadRow(f"the model's chat template refuses it: {error}") from None

    def _plain(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        found = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        return found["input_ids"], found["offset_mapping"]

    def _limited(self, encoded: Encoded) -> Encoded:
        if len(encoded.tokens) > self.max_length:
            raise TooLong(len(encoded.tokens), self.max_length)
        return encoded


def _marked(tokens: list[int], trained: Array) -> Encoded:
    marks = trained.astype(np.uint8)
    # Nothing comes before the first token, so it cannot be predicted.
    marks[:1] = BEGINS
    return Encoded(np.array(tokens, np.int32), marks)


def _require_present(messages: list[Message], tools: Any, prompt: str) -> None:
    """Refuse a row of which the template would drop a part in silence."""
    for message in messages:
        if message["role"] != "assistant" and not _is_in(message["content"], prompt):
            raise BadRow(f"the model's chat template leaves its {message['role']} turn out")
    if any(tool.get("function", tool).get("name", "") not in prompt for tool in tools or ()):
        raise BadRow("the model's chat template leaves its tools out")


def _is_in(content: str, rendered: str) -> bool:
    """Return whether a template has written the content, which it may have quoted or trimmed."""
    if (content := content.strip()) in rendered:
        return True
    words = re.findall(r"[A-Za-z0-9]+", content)
    quoted = json.dumps(content, ensure_ascii=False)[1:-1]
    return quoted in rendered or (bool(words) and all(word in rendered for word in words))


def split_off_answer(row: Row) -> tuple[Row, str]:
    """Return a row without its last answer, and that answer. A document is cut in two."""
    if "text" in row:
        text = row["text"]
        cut = max(text.rfind(" ", 1, min(len(text) // 2, 300)), 0) or max(len(text) // 2, 1)
        return {"text": text[:cut]}, text[cut : cut + 300]
    if "prompt" in row:
        return {"prompt": row["prompt"]}, row.get("completion", "")
    messages = row["messages"]
    last = max(at for at, each in enumerate(messages) if each["role"] == "assistant")
    calls = [json.dumps(call["function"]) for call in messages[last].get("tool_calls", ())]
    return row | {"messages": messages[:last]}, "\n".join([messages[last]["content"], *calls])
