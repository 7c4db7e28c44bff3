"""Parses an SSH login as a job spells it."""

from __future__ import annotations

import re
from typing import Annotated

from pydantic import AfterValidator

from gpuflow.core.job.fields import Text

_LOGIN = re.compile(r"(?:(\S+)@)?(?:\[([0-9A-Fa-f:.]+)\]|(\w[\w.-]*))(?::([0-9]{1,5}))?")


def parse_login(login: str) -> tuple[str | None, str, int | None]:
    match = _LOGIN.fullmatch(login)
    if not match or not 0 < int(match[4] or 1) < 65536:
        raise ValueError(f"should be [user@]host[:port], not {login!r}")
    return match[1], match[2] or match[3], int(match[4]) if match[4] else None


def _checked_login(login: str) -> str:
    parse_login(login)
    return login


Login = Annotated[Text, AfterValidator(_checked_login)]
