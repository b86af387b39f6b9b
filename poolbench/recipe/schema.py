"""A JSON Schema of recipes, sweeps and installed plugins included, for editors."""

from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic.fields import FieldInfo

from poolbench.plugin.registry import KINDS, Registry
from poolbench.recipe.document import DEFAULT_BASELINES, SHORTHAND
from poolbench.recipe.sections import Setting, Study
from poolbench.recipe.sweeps import alternatives, kind_of_values, nested_model

Schema = dict[str, Any]


def recipe_schema(registry: Registry) -> Schema:
    study = _section(Study, sweeps=False)["properties"]
    study["seeds"] = {"anyOf": [{"type": "integer", "minimum": 1}, study["seeds"]], "default": "auto"}
    operators = _swept({"$ref": "#/$defs/operator"})
    setting = _section(Setting)
    return setting | {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "poolbench recipe",
        "description": "A list where one value is expected sweeps it.",
        "required": [*setting["required"], "operators"],
        "properties": {
            **study,
            **setting["properties"],
            "operators": {**operators, "description": "The candidates."},
            "baselines": {**operators, "description": "What the candidates must beat.", "default": DEFAULT_BASELINES},
        },
        "$defs": {kind: _choices(registry, kind) for kind in KINDS},
    }


def _choices(registry: Registry, kind: str) -> Schema:
    choices = []
    for registration in registry.registrations(kind):
        name = {"const": registration.name, "description": registration.model.summary()}
        section = _section(registration.model)
        section["properties"] = {"name": name, **section["properties"]}
        choices += [section] if section["required"] else [name, section]
        section["required"] = ["name", *section["required"]]
    return {"anyOf": choices}


def _section(model: type[BaseModel], sweeps: bool = True) -> Schema:
    return {
        "type": "object",
        "description": (model.__doc__ or "").strip(),
        "properties": {name: _field(name, field, sweeps) for name, field in model.model_fields.items()},
        "required": [name for name, field in model.model_fields.items() if field.is_required()],
        "additionalProperties": False,
    }


def _field(name: str, field: FieldInfo, sweeps: bool) -> Schema:
    model = nested_model(field.annotation)
    about: Schema = {"description": field.description} if field.description else {}
    if model in KINDS.values():
        one: Schema = {"$ref": f"#/$defs/{name}"}
    elif kind := kind_of_values(field.annotation):
        one = {"type": "object", "additionalProperties": _swept({"$ref": f"#/$defs/{kind}"})}
    elif model:
        one = _section(model, sweeps)
        if name in SHORTHAND:
            one = {"anyOf": [one, one["properties"][SHORTHAND[name]]]}
        if type(None) in alternatives(field.annotation):
            one = {"anyOf": [one, {"type": "null"}]}
    else:
        adapter = TypeAdapter[Any](field.rebuild_annotation())
        one = _inline(adapter.json_schema())
        if not field.is_required():
            about["default"] = adapter.dump_python(field.get_default(call_default_factory=True), mode="json")
    return (_swept(one) if sweeps else one) | about


def _inline(schema: Schema) -> Schema:
    """Give a schema with definitions its own base, so that its references resolve when it is embedded."""
    return {"$id": f"urn:poolbench:{'-'.join(schema['$defs'])}", **schema} if "$defs" in schema else schema


def _swept(one: Schema) -> Schema:
    return {"anyOf": [one, {"type": "array", "items": one}]}
