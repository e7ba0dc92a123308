"""An assignment to a public object either takes effect or is refused. It is never ignored."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any


class StrictAttributes:
    """Refuses an assignment to a public name, unless the class has a property with a setter of that name.

    Names that begin with an underscore are free. So are all names on a subclass that is defined outside tfstream,
    because its author decides what they mean.
    """

    __slots__ = ()

    if not TYPE_CHECKING:  # a type checker that sees __setattr__ stops reporting misspelt names

        def __setattr__(self, name: str, value: Any) -> None:
            if name[:1] != "_":
                _check(self, name, value)
            super().__setattr__(name, value)


def _check(target: object, name: str, value: object) -> None:
    """Raises `AttributeError` if assigning to the public attribute `name` of `target` would have no effect."""
    kind = type(target)
    if kind.__module__.partition(".")[0] != "tfstream" or _has_setter(kind, name):
        return
    if callable(value) and callable(getattr(kind, name, None)):
        return  # replacing a method takes effect, and `mock.patch.object` does it
    settable = [other for other in dir(kind) if other[:1] != "_" and _has_setter(kind, other)]
    only = f" Only {', '.join(settable)} can." if settable else ""
    raise AttributeError(
        f"{kind.__name__}.{name} cannot be set.{only} To change an argument, make a new {kind.__name__}"
    )


def _has_setter(kind: type, name: str) -> bool:
    member = getattr(kind, name, None)
    return isinstance(member, property) and member.fset is not None
