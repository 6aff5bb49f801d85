"""Which results may stand side by side."""

from collections.abc import Callable, Iterable
from typing import TypeVar

Result = TypeVar("Result")


def grouped(results: Iterable[Result], are_comparable: Callable[[Result, Result], bool]) -> list[list[Result]]:
    """Each result joins the first group in which it is comparable with every member."""
    groups: list[list[Result]] = []
    for result in results:
        for group in groups:
            if all(are_comparable(member, result) for member in group):
                group.append(result)
                break
        else:
            groups.append([result])
    return groups
