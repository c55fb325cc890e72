"""A suite's predictions, such as `(5;%gap%) < (5;%no_gap%)`. They are parsed, and never run."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

LONGEST, DEEPEST = 10_000, 50
_EQUAL = 1e-3  # bits, as SyntaxGym has it
_TIE = 1e-6  # the same terms in another order differ by less


class Term(NamedTuple):
    """A region's surprisal in a condition. None stands for all its regions."""

    region: int | None
    condition: str


class _Operator(NamedTuple):
    rank: int  # the higher, the more tightly it binds
    takes: type
    gives: type
    apply: Callable[[Any, Any], Any]


_OPERATORS = {
    "|": _Operator(1, bool, bool, np.logical_or),
    "&": _Operator(2, bool, bool, np.logical_and),
    "<": _Operator(3, float, bool, lambda a, b: b - a > _TIE),
    ">": _Operator(3, float, bool, lambda a, b: a - b > _TIE),
    "=": _Operator(3, float, bool, lambda a, b: abs(a - b) <= _EQUAL),
    "+": _Operator(4, float, float, np.add),
    "-": _Operator(4, float, float, np.subtract),
}
_OPERATORS |= dict.fromkeys("\u2013\u2212", _OPERATORS["-"])  # as pasted from a paper
_CLOSING = {"(": ")", "[": "]"}
_TERM = re.compile(r"\(\s*(\d{1,9}|\*)\s*;\s*%([^%]+)%\s*\)")
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d{1,2})?")


class Formula:
    """It raises ValueError, with the reason, if the text is not a prediction."""

    def __init__(self, text: str) -> None:
        if len(text) > LONGEST:
            raise ValueError(f"it has over {LONGEST:,} characters")
        self.text, self._left = text, text.strip()
        self._postfix: list[Term | float | _Operator] = []
        kind = self._expression(rank=1, depth=0)
        if self._left:
            raise self._unexpected("an operator")
        self.terms = [step for step in self._postfix if isinstance(step, Term)]
        if kind is not bool or not self.terms:
            raise ValueError("it does not compare regions by <, > or =")

    def holds(self, surprisal: Callable[[Term], Any]) -> Any:
        """Whether it holds, for numbers or for arrays of them."""
        stack: list[Any] = []
        for step in self._postfix:
            if isinstance(step, _Operator):
                stack[-2:] = [step.apply(*stack[-2:])]
            else:
                stack.append(surprisal(step) if isinstance(step, Term) else step)
        return stack[0]

    def _expression(self, rank: int, depth: int) -> type:
        """Read on while the operators have at least this rank."""
        kind = self._operand(depth)
        while (operator := _OPERATORS.get(self._left[:1])) and operator.rank >= rank:
            sign = self._take(1)
            if {kind, self._expression(operator.rank + 1, depth)} != {operator.takes}:
                wanted = "comparison" if operator.takes is bool else "number"
                raise ValueError(f"{sign} needs a {wanted} on each side")
            self._postfix.append(operator)
            kind = operator.gives
        return kind

    def _operand(self, depth: int) -> type:
        if term := _TERM.match(self._left):
            self._postfix.append(Term(None if term[1] == "*" else int(term[1]), term[2].strip()))
            self._take(term.end())
            return float
        if number := _NUMBER.match(self._left):
            self._postfix.append(float(self._take(number.end())))
            return float
        if self._left[:1] not in _CLOSING:
            raise self._unexpected("a region or a number")
        if depth == DEEPEST:
            raise ValueError(f"it has brackets over {DEEPEST} deep")
        closing = _CLOSING[self._take(1)]
        kind = self._expression(1, depth + 1)
        if not self._left.startswith(closing):
            raise self._unexpected(closing)
        self._take(1)
        return kind

    def _take(self, characters: int) -> str:
        taken, self._left = self._left[:characters], self._left[characters:].lstrip()
        return taken

    def _unexpected(self, wanted: str) -> ValueError:
        place = f"at {self._left[:20]!r}" if self._left else "at its end"
        return ValueError(f"{wanted} is needed {place}")
