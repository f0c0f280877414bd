"""Pairs the rows of a table of predictions with the hidden labels. No error quotes a cell of either."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress

from coral_mcp.guest.kit.files import Unreadable
from coral_mcp.guest.kit.labels import Labels, class_name, is_id_name
from coral_mcp.guest.kit.numerals import cell_number, plain_number
from coral_mcp.guest.kit.tables import ParsedTable, heading

_INDEX_NAME = re.compile(r"|unnamed:_\d+|index|level_0|\.\.\.1|rownames")
"""What pandas and R call the row numbers that they write."""

Key = tuple[str, ...]


class MissingIds(Unreadable):
    pass


def predictions_in(table: ParsedTable, labels: Labels) -> list[str]:
    """The cell that predicts each label, in the labels' order. Raises `Unreadable`."""
    return _Matcher(table, labels).predictions()


def without_zeros(cell: str) -> str:
    """Equal for `007`, `7` and `7.0`, which tools rewrite as one another."""
    name = class_name(cell)
    if number := re.fullmatch(r"\+?(-?)0*(\d+)(?:[.,](\d*?)0*)?", name, re.ASCII):
        return f"{number[1]}{number[2]}.{number[3] or ''}"
    return name


def _normalised(key: Key) -> Key:
    return tuple(without_zeros(cell).casefold() for cell in key)


def _keys(table: ParsedTable, columns: Sequence[int]) -> list[Key]:
    return [tuple(unicodedata.normalize("NFC", cells[at].strip()) for at in columns) for _, cells in table.rows]


def _is_index(name: str) -> bool:
    return _INDEX_NAME.fullmatch(heading(name)) is not None


def _are_row_numbers(keys: list[Key]) -> bool:
    """Whether the keys are 0, 1, 2 and so on, or 1, 2, 3 and so on."""
    return any(all(_normalised(key) == (f"{row}.",) for row, key in enumerate(keys, start)) for start in (0, 1))


def _is_rounded(original: list[str], copy: list[str]) -> bool:
    """Whether a column of measurements is copied in its order, to fewer digits or with the last ones changed."""

    def agree(exact: str, rounded: str) -> bool:
        first, second, places = plain_number(exact), plain_number(rounded), len(rounded.partition(".")[2])
        if first is None or second is None or "." not in exact:
            return without_zeros(exact) == without_zeros(rounded)
        return math.isclose(first, second, rel_tol=1e-14, abs_tol=0.51 * 10**-places)

    return len(original) == len(copy) and all(map(agree, original, copy))


class _Matcher:
    """Throughout, `ours` are columns of the hidden table, and `theirs` are columns of the submitted one."""

    def __init__(self, table: ParsedTable, labels: Labels) -> None:
        self._table, self._hidden, self._labels = table, labels.table, labels
        self._target = table.index(labels.table.columns[labels.target])
        self._cells = table.cells(self._target)

    def predictions(self) -> list[str]:
        """Match rows by id if possible. Otherwise use their order, unless a column shows that it differs."""
        table, hidden, key = self._table, self._hidden, self._labels.key
        if key is not None:
            return self._match_by([key], [table.index(hidden.columns[key])])
        shared = {
            ours: theirs
            for ours, name in enumerate(hidden.columns)
            if ours != self._labels.target and not _is_index(name)
            if (theirs := table.find(name)) is not None and theirs != self._target
        }
        if unique := [ours for ours in shared if self._is_unique([ours])]:
            ids = [ours for ours in unique if is_id_name(hidden.columns[ours])]
            try:
                return self._match_by_any({ours: shared[ours] for ours in ids or unique})
            except MissingIds:
                if ids or not any(_is_rounded(hidden.cells(ours), table.cells(shared[ours])) for ours in unique):
                    raise
                return self._cells
        if shared and self._is_unique([*shared]):
            return self._match_by([*shared], [*shared.values()])
        if cells := self._match_by_renamed_id():
            return cells
        if not shared or [*map(_normalised, _keys(hidden, [*shared]))] == [
            *map(_normalised, _keys(table, [*shared.values()]))
        ]:
            return self._cells
        raise Unreadable(
            f"The rows of {table.name} are not in the order of the hidden ones, going by "
            f"{self._names_of(shared.values())}, and no column identifies a row. "
            "Give one prediction for each row, in the original order."
        )

    def _is_unique(self, columns: Sequence[int]) -> bool:
        return len(set(_keys(self._hidden, columns))) == len(self._hidden.rows)

    def _names_of(self, columns: Iterable[int]) -> str:
        names = [self._table.columns[column] for column in columns]
        return " and ".join(f"'{name}'" if name else "the unnamed column" for name in names)

    def _match_by_any(self, pairs: dict[int, int]) -> list[str]:
        """Match by each pair of columns that has every id. The results must agree."""
        found, errors = {}, []
        for ours, theirs in pairs.items():
            try:
                found[theirs] = self._match_by([ours], [theirs])
            except MissingIds as error:
                errors.append(error)
        if not found:
            raise errors[0]
        return self._agreed([*found.items()])

    def _agreed(self, found: list[tuple[int, list[str]]]) -> list[str]:
        for column, cells in found[1:]:
            if cells != found[0][1]:
                names = self._names_of([found[0][0], column])
                raise Unreadable(f"In {self._table.name}, {names} identify different rows. Correct or remove one.")
        return found[0][1]

    def _match_by(self, ours: Sequence[int], theirs: Sequence[int]) -> list[str]:
        """Match by these columns. Extra ids are ignored, so one file can serve the search and the final grading."""
        wanted = _keys(self._hidden, ours)
        # Where `007` and `7` are two ids, each must be written as the labels have it.
        spellings, exact = Counter(map(_normalised, wanted)), set(wanted)
        given: dict[Key, list[int]] = {}
        respelled: dict[Key, list[int]] = {}
        for row, key in enumerate(_keys(self._table, theirs)):
            if key in exact:
                given.setdefault(key, []).append(row)
            elif spellings[_normalised(key)] == 1:
                respelled.setdefault(_normalised(key), []).append(row)
        rows = [given.get(key) or respelled.get(_normalised(key), []) for key in wanted]
        name, columns = self._table.name, self._names_of(theirs)
        if missing := rows.count([]):
            advice = "Give one prediction for each, and keep its id as it was written."
            raise MissingIds(f"{name} lacks {missing:,} of the {len(rows):,} ids in {columns}. {advice}")
        if any(len({self._value(row) for row in each}) > 1 for each in rows if len(each) > 1):
            raise Unreadable(f"{name} has the same id in {columns} on two rows, with different predictions. Keep one.")
        return [self._cells[each[0]] for each in rows]

    def _value(self, row: int) -> str | float:
        number = cell_number(self._cells[row], self._table.delimiter)
        return class_name(self._cells[row]) if number is None else number

    def _match_by_renamed_id(self) -> list[str] | None:
        """Match by a column that holds the labels' ids or index under any name, if there is one."""
        table, hidden = self._table, self._hidden
        ours = [at for at in self._id_columns(hidden, self._labels.target) if self._is_unique([at])]
        found: list[tuple[int, list[str]]] = []
        for theirs in self._id_columns(table, self._target):
            keys, matches = _keys(table, [theirs]), []
            for column in ours:
                with suppress(MissingIds):
                    matches.append((theirs, self._match_by([column], [theirs])))
            if _are_row_numbers(keys):  # Row numbers can equal the ids by chance.
                unclear = any(cells != self._cells[: len(cells)] for _, cells in matches)
            else:
                unclear = not matches and self._suggests_reordering(keys, ours)
                found += matches
            if unclear:
                names = [hidden.columns[column] for column in ours if not _is_index(hidden.columns[column])]
                advice = f"Add the column '{names[0]}', or remove" if names else "Remove"
                raise Unreadable(
                    f"In {table.name}, {self._names_of([theirs])} and the order of the rows pair predictions with "
                    f"labels differently. {advice} that column and give the rows in their original order."
                )
        return self._agreed(found) if found else None

    def _suggests_reordering(self, keys: list[Key], ours: list[int]) -> bool:
        """Whether the keys are shuffled row numbers, or match most of the labels' ids."""
        if _are_row_numbers(sorted(keys, key=lambda key: (len(_normalised(key)[0]), _normalised(key)))):
            return True
        given = set(map(_normalised, keys))
        return any(2 * len(given.intersection(map(_normalised, _keys(self._hidden, [at])))) > len(keys) for at in ours)

    @staticmethod
    def _id_columns(table: ParsedTable, target: int) -> list[int]:
        """Columns named like an id, and the first column other than the target, unless it holds measurements."""
        first = int(target == 0 and len(table.columns) > 1)
        named = [at for at, name in enumerate(table.columns) if _is_index(name) or is_id_name(name)]
        measured = any(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", cell) for cell in table.cells(first))
        return [at for at in sorted({*named, *([] if measured else [first])}) if at != target]
