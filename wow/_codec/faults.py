"""Finding the place in a value of a fault that shows only once the whole has been dumped."""

from typing import Any, Final

from .form import Form, Misfit, brief, to_json

FAILURES: Final = (Misfit, UnicodeEncodeError, RecursionError)


def _step_into(misfit: Misfit, parent: object, key: object) -> Misfit:
    if isinstance(parent, dict) and "$type" in parent:
        return misfit.at(f".{key}", parent["$type"])
    return misfit.at(f"[{brief(key)}]")


def _children(plain: object) -> dict[Any, Any]:
    return plain if type(plain) is dict else dict(enumerate(plain)) if type(plain) is list else {}


def difference(stored: object, reloaded: object) -> Misfit:
    before, after = _children(stored), _children(reloaded)
    if list(before) == list(after):
        for key in before:
            if to_json(before[key]) != to_json(after[key]):
                return _step_into(difference(before[key], after[key]), stored, key)
    return Misfit(f"would be read back as {brief(reloaded)}, not {brief(stored)}")


def lone_surrogate(text: str, value: object, root: Form) -> Misfit:
    def find(plain: object) -> Misfit | None:
        for key, child in _children(plain).items():
            if found := misfit if text in (key, child) else find(child):
                return _step_into(found, plain, key)
        return None

    misfit = Misfit(f"has a lone surrogate, which is not valid Unicode: {brief(text)}")
    try:
        return find(root.dump(value, 0)) or misfit
    except FAILURES:  # it is in a set, whose items are encoded to be sorted
        return misfit
