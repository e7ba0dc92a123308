"""Takes secrets out of the messages of stores and their libraries, which quote what they were sent."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from urllib.parse import quote

SECRET_NAME = re.compile(r"(?i)secret|passw|token|key|credential|connection_string")
"""Matches the names of variables and options that can hold a secret."""

_STORE_VARIABLES = ("AWS_", "AZURE_", "GOOGLE_", "FSSPEC_", "HF_", "OSS_")
_NOT_SECRET = ("_FILE", "_PATH", "_URI", "_CREDENTIALS")  # such variables say where a secret is
_LONGEST = 400


def masked(message: object, secrets: Iterable[str | None] = ()) -> str:
    """`message` as one short line, without `secrets`, the stores' secret variables, or what looks like a secret."""
    text = re.sub(r"://[^/\s]*:[^/\s]*@", "://", str(message))
    text = re.sub(r"(https?://[^\s?]*|url: /[^\s?]*)\?[^\s'\"]*", r"\1", text)  # a signed address has them in its query
    for secret in [*secrets, *_in_variables()]:
        if secret and secret.strip():
            for form in (secret.strip(), quote(secret, safe="")):
                text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(form)}(?![A-Za-z0-9])", "***", text)
    text = re.sub(r"(?i)\b((?:sig|\w*(?:signature|key|token|secret|password))=|Bearer )[^\s;&'\"]+", r"\1***", text)
    text = re.sub(r"(?is)(Credential=|Invalid header value).*", r"\1 ***", text)
    return " ".join(text.split())[:_LONGEST]


def _in_variables() -> list[str]:
    return [
        value
        for name, value in os.environ.items()
        if name.startswith(_STORE_VARIABLES) and SECRET_NAME.search(name) and not name.endswith(_NOT_SECRET)
    ]
