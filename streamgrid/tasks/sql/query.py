"""Checks a query by DuckDB's own syntax tree, and finds the names that it uses."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import duckdb

from streamgrid.errors import OptionError, listing, suggest
from streamgrid.records.columns.types import quoted
from streamgrid.tasks.sql.database import Connection, gist, sandbox

Node = dict[str, Any]

_ONE_SELECT = "it must be one SELECT, and any PIVOT must list its values with IN"
_READING = {"SELECT_NODE", "SET_OPERATION_NODE", "RECURSIVE_CTE_NODE", "CTE_NODE"}
_TABLE_FUNCTIONS = ("generate_series", "json_each", "json_tree", "range", "repeat", "unnest")
"""Among the others are those that read files, run more SQL, or change how DuckDB behaves."""
_BARRED = {"json_serialize_plan", "sleep_ms", "write_log"}
_OUTER = ("LEFT", "RIGHT", "FULL", "OUTER")
_MEMORY = 64 * 2**20


class Query(NamedTuple):
    """Its names of tables are in lower case, since DuckDB takes no notice of case."""

    text: str
    tables: dict[str, int]
    """Each name after FROM or JOIN, with where it is in the text."""
    subqueries: frozenset[str]
    """The names that WITH defines."""
    names: frozenset[str]
    """All that may be the name of a field, as it is written."""
    takes_all: bool
    """It may use fields that it does not name, as `*` does."""
    has_outer_join: bool

    def check_tables(self, inputs: Collection[str]) -> None:
        """Raises OptionError."""
        known: dict[str, str] = {}
        for name in inputs:
            if (other := known.setdefault(name.lower(), name)) != name:
                raise OptionError("query", f'"{other}" and "{name}" are one table; rename either')
        for name, at in self.tables.items():
            if name not in known and name not in self.subqueries:
                problem = f'"{name}" is not among the task\'s inputs; {suggest(name, inputs)}'
                raise _refusal(self.text, at, problem)
        if unused := [name for lower, name in known.items() if lower not in self.tables]:
            raise OptionError("query", f'it makes no use of the input "{unused[0]}"; remove that')


@lru_cache(64)
def parse(text: str) -> Query:
    """Raises OptionError."""
    with sandbox(_MEMORY) as connection:
        nodes = [*_nodes(_tree(connection, text))]
        for node in nodes:
            if problem := _objection(node):
                raise _refusal(text, node.get("query_location"), problem)
        for name, node in {each.get("function_name"): each for each in nodes}.items():
            if name and not node.get("is_operator") and (problem := _unknown(connection, name)):
                raise _refusal(text, node["query_location"], problem)
    tables = [node for node in nodes if node.get("type") == "BASE_TABLE"]
    paths = [node["column_names"] for node in nodes if node.get("class") == "COLUMN_REF"]
    paths += filter(None, map(_receiver, nodes))
    shared = [name for node in nodes for name in node.get("using_columns", ())]
    rows = {name.lower() for table in tables for name in (table["table_name"], table["alias"])}
    return Query(
        text,
        {table["table_name"].lower(): table["query_location"] for table in tables},
        frozenset(
            entry["key"].lower()
            for node in nodes
            for entry in node.get("cte_map", {}).get("map", ())
        ),
        frozenset([*shared, *(name for path in paths for name in path)]),
        any(map(_takes_all, nodes)) or any(path[-1].lower() in rows for path in paths),
        any(
            node.get("join_type") in _OUTER or node.get("ref_type") == "POSITIONAL"
            for node in nodes
        ),
    )


def _tree(connection: Connection, text: str) -> Node:
    if re.search("[\0\ud800-\udfff]", text):
        raise OptionError("query", "it holds a character that SQL cannot")
    [(serialized,)] = connection.execute("SELECT json_serialize_sql(?)", [text]).fetchall()
    try:
        tree: Node = json.loads(serialized)
    except RecursionError:
        raise OptionError("query", "it is nested too deeply") from None
    if tree["error"] and tree["error_type"] == "parser":
        problem = tree["error_message"]
        if '"-"' in problem:
            problem += '; put a name that has a dash in double quotes, as in "my-task"'
        raise _refusal(text, int(tree.get("position", -1)), problem)
    if tree["error"] or len(tree["statements"]) != 1:
        raise OptionError("query", _ONE_SELECT)
    return tree


def _nodes(tree: Node) -> Iterator[Node]:
    ahead: list[Any] = [tree]
    while ahead:
        if isinstance(item := ahead.pop(), dict):
            yield item
            ahead += reversed(item.values())
        elif isinstance(item, list):
            ahead += reversed(item)


def _objection(node: Node) -> str | None:
    match node:
        case {"type": str(kind)} if kind.endswith("_NODE") and kind not in _READING:
            return _ONE_SELECT
        case {"type": "TABLE_FUNCTION", "function": {"function_name": name}}:
            if name.lower() not in _TABLE_FUNCTIONS:
                allowed = listing(_TABLE_FUNCTIONS)
                return f"it may read only the task's inputs, and {allowed}; not {name}()"
        case {"type": "BASE_TABLE", "qualified_name": {"path": [_, _, *_] as path}}:
            name = ".".join(path)
            return f'there is no table {name}; an input of that name is written "{name}"'
        case {"function_name": name} if name.lower() in _BARRED:
            return f"it may not call {name}()"
        case {"class": "PARAMETER"}:
            return "nothing gives this parameter a value; write the value out"
    return None


def _unknown(connection: Connection, function: str) -> str | None:
    with suppress(duckdb.Error):  # that it lacks its arguments
        try:
            connection.sql(f"SELECT {quoted(function)}()")
        except duckdb.CatalogException as error:
            if "extension" in gist(error):
                return f"{function}() needs an extension of DuckDB, and none can be loaded"
            nearest = re.search(r'Did you mean (".*")\?', str(error))
            advice = f"; did you mean {nearest[1]}?" if nearest else ""
            return f"there is no function {function}(){advice}"
    return None


def _receiver(node: Node) -> list[str]:
    """The names before the function in a call such as `user.name.upper()`."""
    path: list[str] = node["qualified_name"]["path"] if node.get("class") == "FUNCTION" else []
    return path[:-1]


def _takes_all(node: Node) -> bool:
    return bool(
        node.get("class") in ("STAR", "POSITIONAL_REFERENCE")
        or node.get("ref_type") == "NATURAL"
        or node.get("type") == "PIVOT"
        or (node.get("type") == "BASE_TABLE" and node["column_name_alias"])
    )


def _refusal(text: str, at: int | None, problem: str) -> OptionError:
    """`at` counts bytes."""
    data = text.encode()
    if at is not None and 0 <= at <= len(data) and "\n" in text.strip():
        number = data.count(b"\n", 0, at)
        line = data.split(b"\n")[number].decode().strip()
        problem = f"on its line {number + 1} ({line:.80}): {problem}"
    return OptionError("query", problem)
