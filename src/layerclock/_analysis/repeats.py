"""Tell from names and shapes which sibling layers repeat one another.

A number in a name is either an index, as in `block_7`, or part of a role, as in `fc2`. Layers are
repeats if they are built alike and their names differ only in indices.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from layerclock._model.profile import Row

# EfficientNet counts its blocks as 2a, 2b. A kernel's size, as in 3x3, counts nothing.
_NUMBER = re.compile(r"((?<!\d)(?<!\dx)\d+(?!\d|x\d)(?:[a-z](?![A-Za-z]))?)")
_BLOCK_WORD = re.compile(r"(block|layer|stage|level|stack|unit|cell)s?[\W_]?$", re.IGNORECASE)
_MOST_ROLES = 4  # as in conv0 to conv3 of a bottleneck
_LEAST_TWINS = 3  # two layers of one shape may well be norm1 and norm2


class _Name(NamedTuple):
    words: tuple[str, ...]  # what lies before, between and after the numbers
    numbers: tuple[str, ...]


class _Sibling(NamedTuple):
    row: Row
    parent: str
    name: _Name


def _parsed(name: str) -> _Name:
    """Keras's `dense` is the first of `dense_1` and `dense_2`, so every name ends in a number."""
    parts = _NUMBER.split(name)
    if parts[-1] or not name[-1:].isdecimal():
        parts[-1:] = [f"{parts[-1]}_", "", ""]
    return _Name(tuple(parts[::2]), tuple(parts[1::2]))


def pattern(names: Sequence[str]) -> str:
    """The names of repeats as one glob, with a `*` for each number that differs."""
    parsed = [_parsed(name) for name in names]
    text = ""
    for word, *numbers in zip(parsed[0].words, *(each.numbers for each in parsed), strict=False):
        text += word.removesuffix("_") if "" in numbers else word
        text += numbers[0] if len(set(numbers)) == 1 else "*"
    return text


def name_in(parent: str, row: Row) -> str:
    return row.path.removeprefix(f"{parent}/") if parent else row.path


def repeats_in(parents: Sequence[str], children: Mapping[str, Sequence[Row]]) -> list[list[Row]]:
    """Divide the children of parents that repeat one another, in the order in which they ran."""
    siblings = [
        _Sibling(row, parent, _parsed(name_in(parent, row)))
        for parent in parents
        for row in children[parent]
    ]
    stems = Counter(words[0] for words in {each.name.words for each in siblings})
    keys: dict[str, Hashable] = {}
    for kind, alike in enumerate(_built_alike(siblings, children)):
        indices = _indices(
            alike,
            are_blocks=bool(children[alike[0].row.path]),
            are_all=len(alike) == len(siblings),
            are_inner=len(parents) > 1,
            share_stem=stems[alike[0].name.words[0]] > 1,
        )
        keys |= {row.path: (kind, role) for row, role in _roles(alike, indices)}
    found = defaultdict[Hashable, list[Row]](list)
    for each in siblings:
        found[keys[each.row.path]].append(each.row)
    return list(found.values())


def _built_alike(
    siblings: Sequence[_Sibling], children: Mapping[str, Sequence[Row]]
) -> list[list[_Sibling]]:
    """Blocks need only half their parts in common, as a stage's first often has more."""
    kinds = defaultdict[Hashable, list[tuple[set[Hashable], list[_Sibling]]]](list)
    for each in siblings:
        path = each.row.path
        parts: set[Hashable] = {_part(name_in(path, x), x) for x in children[path]}
        known = kinds[each.name.words, each.row.type]
        for outline, members in known:
            if 2 * len(parts & outline) >= len(parts | outline):
                members.append(each)
                break
        else:
            known.append((parts, [each]))
    return [members for known in kinds.values() for _, members in known]


def _part(name: str, row: Row) -> Hashable:
    """A block may have an `Identity` in a part's place, so a type counts only without a name."""
    return row.type if name.isdecimal() else _parsed(name).words


def _indices(
    alike: Sequence[_Sibling], are_blocks: bool, are_all: bool, are_inner: bool, share_stem: bool
) -> set[int]:
    """Which of the numbers in these names are indices.

    `are_all` says that their parents hold nothing else, `are_inner` that those are repeated, and
    `share_stem` that other names begin with the same word.
    """
    words = alike[0].name.words
    counts = [_most_in_one_parent(alike, place) for place in range(len(words) - 1)]
    found = set()
    for place, count in enumerate(counts):
        is_prefix = place < len(counts) - 1
        is_listed = are_all and words == ("", "")
        if count > 1 and (
            count > _MOST_ROLES
            or (_BLOCK_WORD.search(words[place]) and (is_prefix or are_blocks))
            or (is_prefix and not place and share_stem and not are_inner)  # enc0_attn, enc0_mlp
            or (are_blocks and is_listed)
            or (is_listed and _twins(alike, place) == count)
        ):
            found.add(place)
    if found or are_inner:  # what is numbered within a repeated block is a part of it
        return found
    if are_blocks:
        return {max(range(len(counts)), key=counts.__getitem__)}
    return {place for place in range(len(counts)) if _twins(alike, place) >= _LEAST_TWINS}


def _most_in_one_parent(alike: Sequence[_Sibling], place: int) -> int:
    values = {(each.parent, each.name.numbers[place]) for each in alike}
    return max(Counter(parent for parent, _ in values).values())


def _twins(alike: Sequence[_Sibling], place: int) -> int:
    """The most siblings of one shape whose names differ only in this number."""
    shapes = Counter(
        (parent, name.numbers[:place], name.numbers[place + 1 :], row.params, row.output_shape)
        for row, parent, name in alike
    )
    return max(shapes.values())


def _roles(alike: Sequence[_Sibling], indices: set[int]) -> Iterator[tuple[Row, Hashable]]:
    """Where numbers go on from one parent to the next, as Keras's do, their order is the role."""
    roles = [
        tuple(number for place, number in enumerate(each.name.numbers) if place not in indices)
        for each in alike
    ]
    orders = defaultdict[str, dict[Hashable, int]](dict)
    for each, role in zip(alike, roles, strict=True):
        orders[each.parent].setdefault(role, len(orders[each.parent]))
    numbers_go_on = sum(map(len, orders.values())) == len(set(roles))
    for each, role in zip(alike, roles, strict=True):
        yield each.row, orders[each.parent][role] if numbers_go_on else role
