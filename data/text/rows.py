"""Reads a row in any of the usual layouts as a conversation, a prompt and completion, or a text."""

from __future__ import annotations

import ast
import json
from contextlib import suppress
from typing import Any

from gpuflow.data.tables.table import folded
from gpuflow.data.text.records import require_unicode
from gpuflow.training.formats.tokens import BadRow, Message, Row

_TURNS = "messages", "conversations", "conversation"
_PROMPTS = "prompt", "question", "input"
_ANSWERS = "completion", "response", "answer", "output"
KEYS = (
    *_TURNS,
    "instruction",
    *_PROMPTS,
    *_ANSWERS,
    "context",
    "system",
    "history",
    "tools",
    "text",
)
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
# Templates may use these of a turn too.
_PASSED_ON = "name", "tool_call_id", "reasoning_content", "thinking"
_LAYOUTS = "messages, conversations, instruction and output, prompt and completion, or text"


class RowReader:
    """Remembers which keys it has used, so that the others can be named."""

    def __init__(self, text_column: str | None = None, needs_answer: bool = True) -> None:
        self._column, self._needs_answer = text_column, needs_answer
        self.unused: dict[str, None] = {}
        self._left: dict[str, Any] = {}

    def read(self, record: Any) -> Row:
        if isinstance(record, BadRow):
            raise record
        if isinstance(record, str) and not self._needs_answer:
            record = {"prompt": record}
        elif isinstance(record, list):
            record = {"messages": record}
        elif not isinstance(record, dict):
            raise BadRow(f"it should be an object with {_LAYOUTS}")
        self._left = {folded(key): value for key, value in record.items() if value is not None}
        row = self._row(list(record))
        require_unicode(json.dumps(row, ensure_ascii=False, default=_refuse))
        if len(self.unused) < 100:
            self.unused |= dict.fromkeys(name for name, value in self._left.items() if value != "")
        return row

    def _row(self, keys: list[str]) -> Row:
        if self._column and folded(self._column) in self._left:
            return {"text": self._filled(folded(self._column))}
        if self._column and self._needs_answer:
            raise BadRow(f"it has no {self._column}, which data.text names")
        if name := self._first(_TURNS):
            return self._conversation(_messages(self._left.pop(name), name))
        if name := self._first(("instruction", *_PROMPTS)):
            return self._exchange(name)
        if "text" in self._left:
            return {"text": self._filled("text")}
        if empty := [name for name in (*_TURNS, "instruction", *_PROMPTS) if name in self._left]:
            raise BadRow(f"its {empty[0]} is empty")
        has = ", ".join(keys[:10]) or "nothing"
        raise BadRow(f"it should have {_LAYOUTS}, and has {has}")

    def _exchange(self, name: str) -> Row:
        answer = self._first(_ANSWERS) or next((n for n in _ANSWERS if n in self._left), None)
        if answer is None and self._needs_answer:
            raise BadRow(
                f"it has {name}, and no {'output' if name == 'instruction' else 'completion'}"
            )
        if isinstance(self._left[name], list):
            # Only the completion's turns are trained on.
            turns = [each | {"weight": 0} for each in _messages(self._left.pop(name), name)]
            given = self._left.pop(answer) if answer else []
            given = given if isinstance(given, list) else [{"role": "assistant", "content": given}]
            return self._conversation(turns + (_messages(given, answer) if answer else []))

        row = {"prompt": self._filled(name)}
        for key in ("input", "context"):
            if more := _text(self._left.pop(key, ""), key).strip():
                row["prompt"] = f"{row['prompt'].strip()}\n\n{more}"
        if answer and self._needs_answer:
            row["completion"] = self._filled(answer)
        history = _structure(self._left.pop("history", None) or [], "history")
        if name != "instruction" and not (history or self._first(("system", "tools"))):
            return row
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise BadRow("its history should be a list of pairs, each a prompt and its answer")
        texts = [*(each for pair in history for each in pair), *map(str.strip, row.values())]
        roles = "user", "assistant"
        turns = [{"role": roles[at % 2], "content": each} for at, each in enumerate(texts)]
        return self._conversation(_messages(turns, "history"))

    def _conversation(self, messages: list[Message]) -> Row:
        system = _text(self._left.pop("system", ""), "system")
        if system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        while not self._needs_answer and messages and messages[-1]["role"] == "assistant":
            messages.pop()
        if not messages:
            raise BadRow("it has no prompt")
        tools = _structure(self._left.pop("tools", None) or [], "tools")
        if not all(isinstance(each, dict) for each in tools):
            raise BadRow("its tools should be a list of objects")
        return {"messages": messages, **({"tools": _without_nulls(tools)} if tools else {})}

    def _first(self, names: tuple[str, ...]) -> str | None:
        """Return the first of the keys that has a value. A table has empty cells for the others."""
        return next((name for name in names if self._left.get(name, "") not in ("", [])), None)

    def _filled(self, name: str) -> str:
        if not (text := _text(self._left.pop(name), name)).strip():
            untrained = ", so it has no token to train on" if name in _ANSWERS else ""
            raise BadRow(f"its {name} is empty{untrained}")
        return text


def _messages(given: Any, name: str) -> list[Message]:
    if not (turns := _structure(given, name)):
        raise BadRow(f"its {name} is empty")
    return [_message(turn, number) for number, turn in enumerate(turns, 1)]


def _message(turn: Any, number: int) -> Message:
    if not isinstance(turn, dict):
        raise BadRow(f"its turn {number} should be an object with a role and a content")
    given = {key.lower(): value for key, value in turn.items() if value is not None}
    said = str(given.get("role", given.get("from", ""))).strip().lower()
    if said not in _ROLES:
        raise BadRow(
            f"its turn {number} has the role {said!r}, not system, user, assistant or tool"
        )
    content, calls = given.get("content", given.get("value", "")), given.get("tool_calls", [])
    if said == "function_call":
        content, calls = "", content
    elif said in ("tool", "function") and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False, default=_refuse)
    message: Message = {"role": _ROLES[said], "content": _text(content, f"turn {number}")}
    if calls := calls or given.get("function_call"):
        message["tool_calls"] = [*map(_tool_call, _structure(calls, "tool_calls"))]
    elif message["role"] in ("user", "assistant") and not message["content"].strip():
        untrained = ", so it has no token to train on" if message["role"] == "assistant" else ""
        raise BadRow(f"its turn {number}, the {message['role']}'s, is empty{untrained}")
    if given.get("weight") == 0:
        message["weight"] = 0
    return message | {key: given[key] for key in _PASSED_ON if key in given}


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow("one of its tool calls has no name")
    # OpenAI's files have the arguments as text, and templates take them as an object.
    arguments = _structure(function.get("arguments") or {}, "tool call's arguments")
    if len(arguments) != 1 or not isinstance(arguments[0], dict):
        raise BadRow("its tool call's arguments should be an object")
    own = {"name": function["name"], "arguments": _without_nulls(arguments[0])}
    return {"type": "function", "function": own} | ({"id": call["id"]} if call.get("id") else {})


def _structure(value: Any, name: str) -> list[Any]:
    """Return a list, or an object in a list. A cell has it as JSON, or as pandas wrote it."""
    for parse in (json.loads, ast.literal_eval) if isinstance(value, str) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(value)
            break
    if not isinstance(value, list | dict):
        raise BadRow(f"its {name} should be JSON, a list or an object")
    return value if isinstance(value, list) else [value]


def _text(value: Any, name: str) -> str:
    if isinstance(value, list):
        if all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value):
            return "".join(part["text"] for part in value)
    elif isinstance(value, str):
        return value
    elif isinstance(value, int | float) and value == value:
        return json.dumps(value)
    raise BadRow(f"its {name} should be text")


def _without_nulls(value: Any) -> Any:
    """Drop null fields, which Parquet adds for every field that any other row has."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def _refuse(value: Any) -> None:
    raise BadRow(f"it holds a {type(value).__name__}, which is no text")


def identity_of(row: Row) -> str:
    """Return what is said in a row, so that two layouts of one conversation are the same row."""
    if "messages" not in row:
        return "\0".join(text.strip() for text in row.values())
    calls = ([call["function"] for call in each.get("tool_calls", ())] for each in row["messages"])
    said = zip(row["messages"], calls, strict=True)
    return "\0".join(each["content"].strip() + (json.dumps(c) if c else "") for each, c in said)
