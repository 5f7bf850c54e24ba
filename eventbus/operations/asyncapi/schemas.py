"""JSON Schemas of event classes, in AsyncAPI's dialect, which extends draft 7."""

from collections.abc import Sequence
from typing import Any

import msgspec

from eventbus.declare.events import Event

Json = dict[str, Any]


def schemas_of(classes: Sequence[type[Event]]) -> tuple[dict[type[Event], Json], dict[str, Json]]:
    """A reference for each class, and the components that they lead to."""
    references, components = msgspec.json.schema_components(
        classes, schema_hook=lambda kind: {}, ref_template="#/components/schemas/{name}"
    )
    return (
        dict(zip(classes, references, strict=True)),
        {name: _in_draft_7(schema) for name, schema in components.items()},
    )


def _in_draft_7(schema: Any) -> Any:
    """msgspec writes the draft of 2020, with OpenAPI's discriminator."""
    if isinstance(schema, list):
        return [_in_draft_7(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    schema = {name: value for name, value in schema.items() if name != "discriminator"}
    if "prefixItems" in schema:
        if "items" in schema:
            schema["additionalItems"] = schema["items"]
        schema["items"] = schema.pop("prefixItems")
    for keyword in schema.keys() & {"items", "anyOf", "additionalProperties", "propertyNames"}:
        schema[keyword] = _in_draft_7(schema[keyword])
    if "properties" in schema:
        schema["properties"] = {k: _in_draft_7(v) for k, v in schema["properties"].items()}
    return schema
