"""Programs whose types are made on the spot, so that one name can have several definitions."""

import attrs

import wow


def frozen(name, **fields):
    """A class whose fields are each a type, or a (type, default) pair."""
    made = {
        field: attrs.field(type=it[0], default=it[1]) if type(it) is tuple else attrs.field(type=it)
        for field, it in fields.items()
    }
    cls = attrs.make_class(name, made, frozen=True)
    cls.__annotations__ = {field.name: field.type for field in attrs.fields(cls)}
    return cls


def diary(event_type, name="diary", **options):
    """An aggregate that records its command as the event, and whose state counts them."""

    def decide(count: int, command: event_type, ctx: wow.Context):
        return [command]

    def evolve(count: int, event: event_type):
        return count + 1

    return wow.Aggregate(name, **{"initial": 0, "decide": decide, "evolve": evolve} | options)


def box(state_type, name="box", **options):
    """An entity that holds whatever it was last given."""

    def init(flags: state_type, ctx: wow.Context):
        return flags

    def update(state: state_type, message: state_type, ctx: wow.Context):
        return message

    return wow.Entity(name, init=init, update=update, **options)
