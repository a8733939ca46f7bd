"""The names of copied functions and inlined ops, and the original names for error messages."""

from __future__ import annotations

import itertools
import re
import secrets

from layerclock._frameworks.xla.source import LABEL

# No other process has these names, so a persistent cache serves none of them our markers.
_copies = itertools.count(secrets.randbits(48))


def name_of_copy(function: str) -> str:
    return f"{function}_layerclock_{next(_copies)}"


def name_of_original(copy: str) -> str:
    return copy.rpartition("_layerclock_")[0]


def prefix_of_inlined(call: str, function: str) -> str:
    return f"{call}/{re.sub(r'[^A-Za-z0-9_]', '_', function)}/inlined/"


def in_original_names(message: str) -> str:
    message = re.sub(r"_layerclock_\d+\b", "", LABEL.sub("", message))
    return re.sub(r"\{\{node [^}]*/(\w+)/inlined/", r"{{function_node \1}}{{node ", message)
