"""Python expressions over a record's fields, compiled once into a loop over columns."""

import ast
import inspect
import re
import warnings
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from streamgrid.errors import listing, suggest
from streamgrid.records.batch import Column, Problems, Records, item_of
from streamgrid.records.expressions import functions, lint
from streamgrid.records.expressions.functions import CONSTANTS, FUNCTIONS, METHODS
from streamgrid.records.number_spelling import Number, Spelt, read_float

SecretOf = Callable[[str], str]
"""Gives the value of the secret with a name."""

MAX_LENGTH = 10_000
_HELPERS = {
    "among": functions.among,
    "as_truth": functions.as_truth,
    "equal": functions.equal,
    "item": item_of,
    "refuse_as_test": functions.refuse_as_test,
    "zip": zip,
}
_FLAG = (
    '__refuse_as_test() if {0}.__class__ is __str and {0} in {{"false", "False", "FALSE"}} else {0}'
)
_SCOPE: dict[str, Any] = {
    "__builtins__": {"__import__": __import__},  # strftime asks its caller for this
    **{f"__{name}": function for name, function in (_HELPERS | FUNCTIONS).items()},
}
_LENIENT = {ast.Eq: "equal", ast.NotEq: "equal", ast.In: "among", ast.NotIn: "among"}
_FLOAT = re.compile(r"(0|[1-9][0-9]*)\.[0-9]+")
_GROUP_REFERENCE = re.compile(r"(?<!\\)\\[1-7](?![0-7])")
_REFUSED = (ast.Lambda, ast.NamedExpr, ast.Await, ast.Yield, ast.YieldFrom)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_HINTS = {
    r"&&|\|\||\b(AND|OR|NOT)\b|!(?!=)": 'write "and", "or" and "not"',
    r"(?<![=!<>])=(?!=)": "compare with ==",
}


class Expression:
    def __init__(self, text: str, *, is_test: bool = False, secret: SecretOf | None = None) -> None:
        """With `is_test`, only the truth of the value counts. Raises ValueError."""
        self.text = text
        try:
            with warnings.catch_warnings(action="ignore"):  # of \d in a pattern
                tree = parse(text)
            lint.refuse(tree, source := _source(text), is_test=is_test)
            binder = _Binder(source, lint.flags(tree, is_test=is_test), secret)
            body = ast.unparse(binder.visit(tree))
            scope = _SCOPE | binder.numbers | binder.keys
            row = ", ".join(binder.variables.values()) or "__row"
            rows = "__zip(*__columns)" if len(binder.variables) > 1 else "__columns[0]"
            self._of_all = eval(f"lambda __columns: [({body}) for {row} in {rows}]", scope)
            self._of_one = eval(f"lambda {row}: ({body})", scope)
        except (SyntaxError, RecursionError, MemoryError) as error:
            raise ValueError(f"`{text:.80}` cannot be compiled: {error}") from None
        self.fields = tuple(binder.variables)
        self._is_field = body == row

    def __call__(self, batch: Records, problems: Problems) -> Column:
        """The value for each record. Where that fails it is None, and the cause is noted."""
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
        cause = str(error).replace("for unary +", "for *") if "*" in self.text else error
        explanation = (
            f"`{self.text}` failed where {listing(facts, 5) or 'it has no fields'}: {cause}"
        )
        if missing := [name for name, value in known.items() if value is None]:
            if joined := re.search(rf"\b{re.escape(missing[0])}(-[A-Za-z]\w*)+", self.text):
                return f'{explanation}; if that is one name, write field("{joined[0]}")'
            return f"{explanation}; test `{missing[0]} is not None` first"
        if isinstance(error, TypeError) and str in map(type, given):
            return f"{explanation}; int() and float() turn text into a number"
        if isinstance(error, AttributeError | TypeError) and any(
            isinstance(value, Number) for value in given
        ):
            return f"{explanation}; str() turns a number into text"
        return explanation


def parse(text: str) -> ast.expr:
    """Raises ValueError, with a hint, unless the text is a Python expression."""
    if len(text) > MAX_LENGTH:
        raise ValueError(f"an expression may have {MAX_LENGTH} characters; use a function")
    try:
        return ast.parse(_source(text), mode="eval").body
    except (SyntaxError, RecursionError, MemoryError) as error:
        hints = (hint for pattern, hint in _HINTS.items() if re.search(pattern, text))
        hint = next(hints, 'quote text, and write an unusual name as field("user agent")')
        cause = getattr(error, "msg", "it is nested too deeply")
        raise ValueError(f"`{text:.80}` is not a Python expression ({cause}); {hint}") from None


def _source(text: str) -> str:
    return f"({text}\n)" if "\n" in text.strip() else text.strip()


class _Binder(ast.NodeTransformer):
    """Turns each field into a variable, and refuses what an expression may not do."""

    def __init__(self, source: str, flags: set[ast.expr], secret: SecretOf | None) -> None:
        self.variables: dict[str, str] = {}
        self.numbers: dict[str, Spelt] = {}
        """The numbers that the expression compares with, where a float would lose digits."""
        self.keys: dict[str, str] = {}
        """The values of secrets. Only `hash` is given them, so no expression can show one."""
        self._source, self._flags, self._secret = source, flags, secret
        self._locals: set[str] = set()

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, _REFUSED):
            raise ValueError(f"`{ast.unparse(node):.80}` is not allowed here; use a function")
        if not isinstance(node, _COMPREHENSIONS):
            bound = super().visit(node)
            if node in self._flags and isinstance(bound, ast.Name):
                return ast.parse(_FLAG.format(bound.id), mode="eval").body
            return bound
        outer = self._locals
        for loop in node.generators:
            loop.iter = self.visit(loop.iter)
            self._locals = self._locals.union(_names_bound_by(loop.target))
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

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        """Python would make "9.59.5" of "9.5" * 2, but it refuses +"9.5"."""
        sides = node.left, node.right
        may_repeat = isinstance(node.op, ast.Mult) and not any(map(_settles_product, sides))
        self.generic_visit(node)
        if may_repeat:
            node.left, node.right = (
                each if isinstance(each, ast.Constant) else ast.UnaryOp(ast.UAdd(), each)
                for each in (node.left, node.right)
            )
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        operands = [self._operand(each) for each in (node.left, *node.comparators)]
        pairs = zip(node.ops, pairwise(operands), strict=True)
        tests = [_comparison(operator, *pair) for operator, pair in pairs]
        if len(tests) > 1 and all(isinstance(test, ast.Compare) for test in tests):
            return ast.Compare(operands[0], node.ops, operands[1:])
        return ast.BoolOp(ast.And(), tests) if len(tests) > 1 else tests[0]

    def visit_Call(self, node: ast.Call) -> ast.expr:
        match node.func, node.args:
            case ast.Name("field"), [ast.Constant(str(name))]:
                return self._field(name)
            case ast.Name("field"), _:
                raise ValueError('field() takes a name in quotes, as in field("user agent")')
            case ast.Name("matches" | "extract" as name), [_, pattern]:
                self._mend_pattern(pattern)
                node.func = ast.Name(f"__{name}")
            case ast.Name("regex_replace"), [_, pattern, new]:
                self._mend_pattern(pattern)
                self._check_replacement(pattern, new)
                node.func = ast.Name("__regex_replace")
            case ast.Name("hash"), [value] if [each.arg for each in node.keywords] == ["secret"]:
                return _call("hash", self.visit(value), self._key(node.keywords[0].value))
            case ast.Name(name), _ if name in FUNCTIONS:
                _check_arguments(name, node)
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

    def _operand(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.List | ast.Tuple | ast.Set):
            node.elts = [self._operand(each) for each in node.elts]
            return node
        is_float = isinstance(node, ast.Constant) and type(node.value) is float
        digits = is_float and _FLOAT.fullmatch(lint.as_typed(node, self._source))
        if digits and isinstance(number := read_float(digits[0]), Spelt):
            self.numbers[name := f"__number{len(self.numbers)}"] = number
            return ast.Name(name)
        visited: ast.expr = self.visit(node)
        return visited

    def _mend_pattern(self, pattern: ast.expr) -> None:
        """Without an r before its quotes, Python has made a backspace of each word boundary."""
        for node in ast.walk(pattern):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                node.value = node.value.replace("\b", r"\b")
        if isinstance(pattern, ast.Constant) and isinstance(text := pattern.value, str):
            self._refuse_lost_group(pattern, text)
            _check_pattern(text)

    def _check_replacement(self, pattern: ast.expr, new: ast.expr) -> None:
        if isinstance(new, ast.Constant) and isinstance(text := new.value, str):
            self._refuse_lost_group(new, text)
            if isinstance(pattern, ast.Constant) and isinstance(pattern.value, str):
                try:
                    re.sub(pattern.value, text, "")
                except (re.error, IndexError) as error:
                    raise ValueError(f"{text!r:.80} is not a replacement: {error}") from None

    def _refuse_lost_group(self, node: ast.expr, text: str) -> None:
        typed = lint.as_typed(node, self._source)
        if (found := _GROUP_REFERENCE.search(typed)) and chr(int(found[0][1])) in text:
            raise ValueError(f"{found[0]} in {typed:.80} is no group; write r{typed:.80}")

    def _key(self, name: ast.expr) -> ast.Name:
        if not (isinstance(name, ast.Constant) and isinstance(name.value, str)):
            raise ValueError('name the secret in quotes, as in hash(client, secret="log_key")')
        if not self._secret:
            raise ValueError("only map can use a secret; set a field to the hash in a map task")
        if not (key := self._secret(name.value)):
            raise ValueError(f'the secret "{name.value}" is empty')
        self.keys[variable := f"__key{len(self.keys)}"] = key
        return ast.Name(variable)

    def _field(self, name: str) -> ast.Name:
        return ast.Name(self.variables.setdefault(name, f"__field{len(self.variables)}"))


def _names_bound_by(target: ast.expr) -> list[str]:
    match target:
        case ast.Name(name):
            return [name]
        case ast.Starred(inner):
            return _names_bound_by(inner)
        case ast.Tuple(parts) | ast.List(parts):
            return [name for part in parts for name in _names_bound_by(part)]
    raise ValueError(f"`for {ast.unparse(target):.80}` is not allowed here; use a plain name")


def _comparison(operator: ast.cmpop, left: ast.expr, right: ast.expr) -> ast.expr:
    match operator, right:
        case ast.Is() | ast.IsNot(), ast.Constant(value) if type(value) in (str, int, float):
            raise ValueError(f"`is {value!r:.60}` does not compare values; write == or !=")
        case ast.Is() | ast.IsNot(), ast.Constant(bool()):
            return ast.Compare(_call("as_truth", left), [operator], [right])
        # Whether an empty cell is missing or empty text depends on the rest of its column.
        case ast.Eq() | ast.NotEq(), ast.Constant(""):
            filled = ast.Compare(ast.Constant(None), [ast.IsNot(), ast.NotEq()], [left, right])
            return ast.UnaryOp(ast.Not(), filled) if isinstance(operator, ast.Eq) else filled
        case ast.Eq() | ast.NotEq(), _ if isinstance(left, ast.Constant) and left.value == "":
            return _comparison(operator, right, left)
        case ast.In() | ast.NotIn(), ast.List(items) | ast.Tuple(items) | ast.Set(items) if any(
            isinstance(each, ast.Constant) and each.value == "" for each in items
        ):
            right = ast.Tuple([*items, ast.Constant(None)])
    if not (function := _LENIENT.get(type(operator))) or _is_words(left) or _is_words(right):
        return ast.Compare(left, [operator], [right])
    test = _call(function, left, right)
    return ast.UnaryOp(ast.Not(), test) if isinstance(operator, ast.NotEq | ast.NotIn) else test


def _settles_product(side: ast.expr) -> bool:
    """With this operand, `*` either cannot repeat the other side, or is plainly meant to repeat."""
    match side:
        case ast.Constant(value):
            return type(value) is not int
        case ast.List() | ast.Tuple() | ast.JoinedStr() | ast.Call(ast.Name("str" | "list")):
            return True
    return False


def _is_words(node: ast.expr) -> bool:
    """Whether this is None or text that equals only text, for which Python's `==` is as good."""
    if isinstance(node, ast.List | ast.Tuple | ast.Set):
        return all(map(_is_words, node.elts))
    match node:
        case ast.Constant(str(text)):
            return not functions.may_spell(text)
    return isinstance(node, ast.Constant) and node.value is None


def _call(function: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(f"__{function}"), list(arguments), [])


def _check_arguments(name: str, call: ast.Call) -> None:
    function = FUNCTIONS[name]
    is_spread = ast.Starred in map(type, call.args) or not all(each.arg for each in call.keywords)
    if inspect.isfunction(inspect.unwrap(function)) and not is_spread:
        try:
            inspect.signature(function).bind(*call.args, **{str(k.arg): k for k in call.keywords})
        except TypeError as error:
            takes = ", ".join(inspect.signature(function).parameters)
            raise ValueError(f"{name}() takes {takes}: {error}") from None


def _check_pattern(pattern: str) -> None:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r:.80} is not a regular expression: {error}") from None
