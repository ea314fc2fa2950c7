"""A program written against a release keeps working. New names and arguments are added to the fixture."""

import inspect
import json
from pathlib import Path

import lightning_distpart as package


def parameters_of(function):
    """Each one as text, with "*" before those that are keyword-only."""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    plain = [p.replace(default=p.default.__name__) if inspect.isfunction(p.default) else p for p in parameters]
    return ", ".join("*" * (p.kind is p.KEYWORD_ONLY) + str(p) for p in plain if p.name not in ("self", "cls"))


def public_api():
    plan = package.preview(range(2), world_size=1, batch_size=1)
    values = {"preview()": type(plan), "PartitionAudit.report": type(package.PartitionAudit().report)}
    for prefix, module in {"": package, "graph.": package.graph, "testing.": package.testing}.items():
        values |= {prefix + name: getattr(module, name) for name in module.__all__}
    api = {}
    for name, value in values.items():
        if inspect.isclass(value) and issubclass(value, Exception):
            api[name] = f"derives from {value.__base__.__name__}"
        elif callable(value) and name not in ("preview()", "PartitionAudit.report"):
            api[name] = parameters_of(value)
        for base in (base for base in getattr(value, "__mro__", ()) if base.__module__.startswith(package.__name__)):
            for member in (member for member in vars(base) if not member.startswith("_")):
                found = getattr(value, member)
                api[f"{name}.{member}"] = parameters_of(found) if inspect.isroutine(found) else "an attribute"
    return api


def test_only_the_intended_names_are_public_and_none_has_changed():
    assert public_api() == json.loads((Path(__file__).parent / "fixtures" / "public_api.json").read_text())
