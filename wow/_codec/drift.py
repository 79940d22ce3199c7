"""How a codec's shapes have changed since an earlier deploy, and which stored values that harms.

Shapes can prove a change harmless. They cannot prove it harmful, since a migration is any function
and a type may never have been stored. So they only say what to look for in the values.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from .migrations import Migration

Shapes: TypeAlias = Mapping[str, Any]

_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?[\w$]+|[^\s|]""")
_DEFAULTS = ("default", "unconverted_default", "factory")


class Drift:
    """`migrations` are those added since `old` was deployed."""

    def __init__(self, old: Shapes, new: Shapes, migrations: Sequence[Migration]) -> None:
        self._old, self._new = old, new
        self._migrated = bool(migrations)
        # A value is harmed by the first kind if it has the field, and by the second if it lacks it.
        self._if_present: dict[str, dict[str, str]] = {}
        self._if_absent: dict[str, dict[str, str]] = {}
        self._if_untagged: str | None = None
        self._reinterpreted = {
            name for name, shape in old.items() if _members_moved(shape, new.get(name))
        }
        self.is_harmless = not migrations
        if change := self._type_change(old["$root"], new["$root"]):
            self._if_untagged = None if migrations else f"the value's type {change}"
        for name in self._reinterpreted if not migrations else ():
            self._note_if_present(name, "$value", f"the members of {name} have other values now")
        for name, shape in old.items():
            if name != "$root":
                tag, bracket, arguments = name.partition("[")
                tag = _renamed(tag, migrations)
                self._compare(tag, shape, self._successor(tag, bracket + arguments))

    def harm(self, plain: Any) -> str | None:
        """How a migrated value, which still loads, would change its meaning."""
        if self._if_untagged and not (type(plain) is dict and "$type" in plain):
            return self._if_untagged
        return self._harm_within(plain) if self._if_present or self._if_absent else None

    def _harm_within(self, plain: Any) -> str | None:
        if type(plain) is dict:
            name = plain.get("$type", "")
            for field, harm in self._if_present.get(name, {}).items():
                if plain.get(field) is not None:
                    return harm
            for field, harm in self._if_absent.get(name, {}).items():
                if field not in plain:
                    return harm
            plain = list(plain.values())
        return (
            next(filter(None, map(self._harm_within, plain)), None) if type(plain) is list else None
        )

    def _note_if_present(self, name: str, field: str, harm: str) -> None:
        self._if_present.setdefault(name, {})[field] = (
            f"{harm}. Add a Migration that rewrites it, or that returns it as it is if its stored "
            "form is still right"
        )

    def _successor(self, tag: str, arguments: str) -> Any:
        """The new shape of a type. A generic class is stored without its arguments."""
        if tag + arguments in self._new:
            return self._new[tag + arguments]
        self.is_harmless = False
        namesakes = [shape for name, shape in self._new.items() if name.partition("[")[0] == tag]
        return namesakes[0] if len(namesakes) == 1 else None

    def _compare(self, name: str, old: Any, new: Any) -> None:
        if new is None or new["kind"] != old["kind"] or "fields" not in old:
            kept = (
                new is not None
                and old.get("members", old).items() <= new.get("members", new).items()
            )
            self.is_harmless &= kept
            return
        self.is_harmless &= old["fields"].keys() <= new["fields"].keys()
        for field, now in new["fields"].items():
            before = old["fields"].get(field)
            change = before and self._type_change(before["type"], now["type"])
            if change and not self._migrated:
                self._note_if_present(name, field, f"{name}.{field} {change}")
            if why := _default_change(before, now):
                self.is_harmless = False
                self._if_absent.setdefault(name, {})[field] = (
                    f"{name}.{field} {why}, and it was stored without that field. Add "
                    f"Migration.add_field({name!r}, {field!r}, ...) with the value that it meant"
                )

    def _type_change(self, old: str, new: str) -> str | None:
        """None if the type has only gained members that no stored value can be mistaken for."""
        wanted = _TOKEN.findall(old)
        if moved := self._reinterpreted.intersection(wanted):
            self.is_harmless = False
            return f"is a {min(moved)}, whose members have other values now"
        offered = _TOKEN.findall(new)
        for token in wanted:
            if token in offered:
                offered.remove(token)
        kept = [token for token in _TOKEN.findall(new) if token not in offered or token in wanted]
        if kept == wanted and all(self._is_distinct(token) for token in offered):
            return None
        self.is_harmless = False
        # If only classes or literals differ, whatever still loads means what it did.
        differing = set(wanted) ^ set(_TOKEN.findall(new))
        if all(token == "," or self._is_distinct(token) for token in differing):
            return None
        return f"has changed from {old} to {new}"

    def _is_distinct(self, token: str) -> bool:
        shape = self._new.get(token) or self._old.get(token) or {}
        return token == "None" or token[0] in "'\"-0123456789" or shape.get("kind") == "class"


def _default_change(before: Any, now: Any) -> str | None:
    if before is not None and before.get("required"):
        return None
    if now.get("factory") and not (before and before.get("factory")):
        return "gets a different default each time"
    if before is None:
        return "is required" if now.get("required") else None
    if any(before.get(key, ...) != now.get(key, ...) for key in _DEFAULTS):
        return "has another default now"
    return None


def _members_moved(old: Any, new: Any) -> bool:
    """Whether a stored value of an enum would be read as another of its old members."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return False
    before, now = old.get("members", {}), new.get("members", {})
    return any(now.get(name, value) != value for name, value in before.items())


def _renamed(name: str, migrations: Sequence[Migration]) -> str:
    for migration in migrations:
        with suppress(Exception):  # One that needs real fields gives no hint, and that is all.
            name, _ = migration.rewrite(name, {})
    return name
