"""The form of a union: a member is chosen by a value's exact type, or by its JSON's tag."""

from collections.abc import Sequence
from typing import Any

from .._errors import DefinitionError
from .form import Dump, Form, Load, Misfit, Reload, Style, brief, expected
from .scalars import FLOAT, NONE


def union_form(members: Sequence[Form], style: Style) -> Form:
    shape = " | ".join(sorted(member.shape for member in members))
    others = [member for member in members if member is not NONE]
    dump, load = _optional(others[0]) if len(others) == 1 else _tagged(members, shape, style)
    types = tuple(kind for member in members for kind in member.types)
    verbatim = frozenset(kind for member in members for kind in member.verbatim)
    form = Form(shape, types, dump, load, parts=tuple(members), verbatim=verbatim)
    form.shortcut = lambda: _reloader(form)
    return form


def _reloader(union: Form) -> Reload | None:
    if union.is_recursive():
        return None
    # A tagged member's own reloader would be given its JSON with the tag still around it.
    bare = [member for member in union.parts if member.is_identical() or not member.tag]
    reloads = {kind: member.reloader() for member in bare for kind in member.types}

    def reload(value: object, plain: object) -> object:
        chosen = reloads.get(type(value))
        return chosen(value, plain) if chosen else union.load(plain)

    return reload


def _optional(member: Form) -> tuple[Dump, Load]:
    return (
        lambda value, depth: None if value is None else member.dump(value, depth),
        lambda plain: None if plain is None else member.load(plain),
    )


def _dump_member(member: Form, style: Style) -> Dump:
    if style is Style.PUBLIC and member.name and not member.tag:
        return lambda value, depth: {"$type": member.name, **member.dump(value, depth)}
    return member.dump_tagged()


def _tagged(members: Sequence[Form], shape: str, style: Style) -> tuple[Dump, Load]:
    claims: dict[object, Form] = {}
    for member in members:
        for claim in (*member.types, member.name or member):
            if (other := claims.setdefault(claim, member)) is not member:
                raise DefinitionError(
                    f"a value cannot show whether it is {other.shape} or {member.shape}. "
                    "Keep one of them in the union, or wrap each in a class of its own."
                )
    owners = {kind: member for member in members for kind in member.types}
    dumps = {kind: _dump_member(member, style) for kind, member in owners.items()}
    by_name = {member.name: member for member in members if member.name}
    by_tag = {member.tag: member for member in members if member.tag and not member.name}
    bare = {kind: member for kind, member in owners.items() if not member.tag and not member.name}
    # A migration's list or dict comes with no tag.
    for kind in owners.keys() & {list, dict}:
        bare[kind] = owners[kind]
    if FLOAT in members:
        bare.setdefault(int, FLOAT)
        by_tag["$float"] = FLOAT
    if int in owners:
        by_tag["$int"] = owners[int]
    # What was stored before classes joined this member in a union has no tag.
    others = [member for member in members if member is not NONE and not member.is_class]
    elder = others[0] if len(others) == 1 and others[0].tag else None
    elder_names = (
        {form.name for form in elder.reachable() if form.name} if elder and elder.name else ()
    )

    def dump(value: Any, depth: int) -> object:
        if chosen := dumps.get(type(value)):
            return chosen(value, depth)
        for member in members:
            if isinstance(value, member.also):
                return dumps[member.types[0]](value, depth)
        raise expected(f"one of {shape}", value)

    def load(plain: Any) -> object:
        if type(plain) is dict:
            if type(name := plain.get("$type")) is str:
                if member := by_name.get(name, elder if name in elder_names else None):
                    return member.load(plain)
                raise Misfit(f"has the type {brief(name)}, which is not one of {shape}")
            if len(plain) == 1 and (member := by_tag.get(tag := next(iter(plain)))):
                return member.load(plain[tag] if member.tag else plain)
        if member := bare.get(type(plain), elder):
            return member.load(plain)
        raise expected(f"one of {shape}", plain)

    return dump, load
