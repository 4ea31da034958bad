"""Python expressions over a record's fields, compiled once into a loop over columns."""

import ast
import re
import warnings
from typing import Any

from streamgrid.errors import listing, suggest
from streamgrid.records.batch import Column, Problems, Records, item_of
from streamgrid.records.vocabulary import CONSTANTS, FUNCTIONS, METHODS

MAX_LENGTH = 10_000
_SCOPE = {"__builtins__": {}, "__item": item_of, "__zip": zip} | {
    f"__{name}": function for name, function in FUNCTIONS.items()
}
_REFUSED = (ast.Lambda, ast.NamedExpr, ast.Await, ast.Yield, ast.YieldFrom)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_HINTS = {
    r"&&|\|\||\b(AND|OR|NOT)\b|!(?!=)": 'write "and", "or" and "not"',
    r"(?<![=!<>])=(?!=)": "compare with ==",
}


class Expression:
    def __init__(self, text: str) -> None:
        """Raises ValueError."""
        self.text = text
        binder = _Binder()
        try:
            with warnings.catch_warnings(action="ignore"):  # of \d in a pattern
                body = ast.unparse(binder.visit(parse(text)))
            row = ", ".join(binder.variables.values()) or "__row"
            rows = "__zip(*__columns)" if len(binder.variables) > 1 else "__columns[0]"
            self._of_all = eval(f"lambda __columns: [({body}) for {row} in {rows}]", _SCOPE)
            self._of_one = eval(f"lambda {row}: ({body})", _SCOPE)
        except (SyntaxError, RecursionError, MemoryError) as error:
            raise ValueError(f"`{text:.80}` cannot be compiled: {error}") from None
        self.fields = tuple(binder.variables)
        self._is_field = body == row

    def __call__(self, batch: Records, problems: Problems) -> Column:
        """Its value for each record. Where it fails that is None, and the cause is noted."""
        columns = batch.columns(self.fields) or [batch.items]
        if self._is_field:
            return columns[0]
        try:
            values: Column = self._of_all(columns)
        except Exception:
            values = []
            for row, given in enumerate(zip(*columns, strict=True)):
                try:
                    values.append(self._of_one(*given))
                except Exception as error:
                    values.append(None)
                    problems.setdefault(row, self._explain(error, given))
        return values

    def _explain(self, error: Exception, given: tuple[Any, ...]) -> str:
        known = dict(zip(self.fields, given, strict=False))
        facts = (
            f"{name} is missing" if value is None else f"{name} is {value!r:.60}"
            for name, value in known.items()
        )
        explanation = (
            f"`{self.text}` failed where {listing(facts, 5) or 'it has no fields'}: {error}"
        )
        if missing := [name for name, value in known.items() if value is None]:
            if joined := re.search(rf"\b{re.escape(missing[0])}(-[A-Za-z]\w*)+", self.text):
                return f'{explanation}; if that is one name, write field("{joined[0]}")'
            return f"{explanation}; test `{missing[0]} is not None` first"
        if isinstance(error, TypeError) and str in map(type, given):
            return f"{explanation}; int() and float() turn text into a number"
        return explanation


def parse(text: str) -> ast.expr:
    """Raises ValueError."""
    if len(text) > MAX_LENGTH:
        raise ValueError(f"an expression may have {MAX_LENGTH} characters; use a function")
    try:
        return ast.parse(f"({text}\n)" if "\n" in text.strip() else text.strip(), mode="eval").body
    except (SyntaxError, RecursionError, MemoryError) as error:
        hints = (hint for pattern, hint in _HINTS.items() if re.search(pattern, text))
        hint = next(hints, 'quote text, and write an unusual name as field("user agent")')
        cause = getattr(error, "msg", "it is nested too deeply")
        raise ValueError(f"`{text:.80}` is not a Python expression ({cause}); {hint}") from None


class _Binder(ast.NodeTransformer):
    """Turns each field into a variable, and refuses what an expression may not do."""

    def __init__(self) -> None:
        self.variables: dict[str, str] = {}
        self._locals: set[str] = set()

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, _REFUSED):
            raise ValueError(f"`{ast.unparse(node):.80}` is not allowed here; use a function")
        if not isinstance(node, _COMPREHENSIONS):
            return super().visit(node)
        outer = self._locals
        for loop in node.generators:
            loop.iter = self.visit(loop.iter)
            names = (each.id for each in ast.walk(loop.target) if isinstance(each, ast.Name))
            self._locals = self._locals.union(names)
        self.generic_visit(node)
        self._locals = outer
        return node

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        node.ifs = [self.visit(test) for test in node.ifs]
        return node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self._locals:
            return node
        return ast.Constant(CONSTANTS[node.id]) if node.id in CONSTANTS else self._field(node.id)

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        root: ast.expr = node
        while isinstance(root, ast.Attribute):
            root = root.value
        if isinstance(root, ast.Name) and root.id not in self._locals:
            return self._field(ast.unparse(node))
        return _call("item", self.visit(node.value), ast.Constant(node.attr))

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        return node if isinstance(node.slice, ast.Slice) else _call("item", node.value, node.slice)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        match node.func, node.args:
            case ast.Name("field"), [ast.Constant(str(name))]:
                return self._field(name)
            case ast.Name("field"), _:
                raise ValueError('field() takes a name in quotes, as in field("user agent")')
            case ast.Name("matches" | "extract" as name), [_, ast.Constant(str(pattern))]:
                _check_pattern(pattern)
                node.func = ast.Name(f"__{name}")
            case ast.Name(name), _ if name in FUNCTIONS:
                node.func = ast.Name(f"__{name}")
            case ast.Attribute(owner, name), _ if name in METHODS:
                node.func = ast.Attribute(self.visit(owner), name)
            case ast.Attribute(_, name), _:
                raise ValueError(f'there is no method "{name}"; {suggest(name, METHODS)}')
            case function, _:
                name = ast.unparse(function)
                raise ValueError(f'there is no function "{name}"; {suggest(name, FUNCTIONS)}')
        node.args = [self.visit(each) for each in node.args]
        node.keywords = [self.visit(each) for each in node.keywords]
        return node

    def _field(self, name: str) -> ast.Name:
        return ast.Name(self.variables.setdefault(name, f"__field{len(self.variables)}"))


def _call(function: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(f"__{function}"), list(arguments), [])


def _check_pattern(pattern: str) -> None:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r:.80} is not a regular expression: {error}") from None
