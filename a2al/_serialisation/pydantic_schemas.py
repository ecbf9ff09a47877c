"""The schemas by which pydantic validates, serialises and describes the public values.

An AID is text. Any other value is an object of its public fields, in which bytes are in Base64. A value is
always made by its constructor, so that its own checks apply.
"""

import base64
import inspect
from functools import cache
from typing import Any, get_type_hints

import attrs
from pydantic import GetCoreSchemaHandler, TypeAdapter
from pydantic_core import CoreSchema, PydanticSerializationUnexpectedValue, SchemaSerializer
from pydantic_core import core_schema as schemas

from a2al._serialisation.fields import portable_fields, public_fields
from a2al.core.identity.aid import AID

TAG = "type"  # the key that names the class of a member of a union, since two may have the same fields


def core_schema(kind: type, handler: GetCoreSchemaHandler, *, is_tagged: bool) -> CoreSchema:
    """Make the schema of a field that is annotated with this class."""
    if kind is AID:
        return _aid_schema()
    return _value_schema(kind, handler, {TAG: kind.__name__} if is_tagged else {})


@cache
def serializer(kind: type) -> SchemaSerializer:
    """Make the serialiser of an object of this class that has no annotation."""
    if kind is AID:  # Its own schema would hand it back to this serialiser, for ever.
        return SchemaSerializer(schemas.any_schema(serialization=schemas.to_string_ser_schema()))
    return SchemaSerializer(TypeAdapter(kind).core_schema)


def _aid_schema() -> CoreSchema:
    def serialise(value: object, info: schemas.SerializationInfo) -> object:
        _expect(value, AID)
        return str(value) if info.mode_is_json() else value

    from_text = schemas.no_info_after_validator_function(AID, schemas.str_schema())
    from_python = schemas.lax_or_strict_schema(
        lax_schema=schemas.no_info_plain_validator_function(_read_aid),
        strict_schema=schemas.is_instance_schema(AID),
    )
    return schemas.json_or_python_schema(
        json_schema=from_text,
        python_schema=from_python,
        serialization=schemas.plain_serializer_function_ser_schema(serialise, info_arg=True),
        metadata={"pydantic_js_updates": {"description": "An agent's address (AID)."}},
    )


def _read_aid(given: Any) -> AID:
    """Take its constructor's arguments too, which LangGraph gives for a class that it may not construct."""
    if isinstance(given, dict) and given.keys() == {"value"}:
        return AID(**given)
    return AID(given)


def _value_schema(kind: type, handler: GetCoreSchemaHandler, tag: dict[str, str]) -> CoreSchema:
    def construct(given: dict[str, Any]) -> object:
        return kind(**{name: value for name, value in given.items() if name not in tag})

    def validate(value: object, validate_fields: schemas.ValidatorFunctionWrapHandler) -> object:
        return value if isinstance(value, kind) else construct(validate_fields(value))

    def serialise(
        value: object,
        serialise_fields: schemas.SerializerFunctionWrapHandler,
        info: schemas.SerializationInfo,
    ) -> object:
        _expect(value, kind)
        return serialise_fields(tag | portable_fields(value, for_json=info.mode_is_json()))

    # With a config of its own, a model's options such as `str_strip_whitespace` do not alter the value.
    fields = schemas.typed_dict_schema(_field_schemas(kind, handler, tag), config=schemas.CoreConfig())
    any_fields = {name: schemas.typed_dict_field(schemas.any_schema()) for name in fields["fields"]}
    summary = " ".join((inspect.getdoc(kind) or "").partition("\n\n")[0].split())
    return schemas.json_or_python_schema(
        json_schema=schemas.no_info_after_validator_function(construct, fields),
        python_schema=schemas.no_info_wrap_validator_function(validate, fields),
        serialization=schemas.wrap_serializer_function_ser_schema(
            serialise, schema=schemas.typed_dict_schema(any_fields), info_arg=True
        ),
        ref=f"{kind.__module__}.{kind.__name__}:{id(kind)}",
        metadata={"pydantic_js_updates": {"title": kind.__name__, "description": summary}},
    )


def _field_schemas(
    kind: type, handler: GetCoreSchemaHandler, tag: dict[str, str]
) -> dict[str, schemas.TypedDictField]:
    fields = {key: schemas.typed_dict_field(schemas.literal_schema([name])) for key, name in tag.items()}
    hints = get_type_hints(kind)
    for field in public_fields(kind):
        hint = hints[field.name]
        schema = _bytes_schema() if hint is bytes else handler.generate_schema(hint)
        fields[field.name] = schemas.typed_dict_field(schema, required=field.default is attrs.NOTHING)
    return fields


def _bytes_schema() -> CoreSchema:
    """Text is Base64 even when it is a Python object, because FastAPI parses a body before validating it."""

    def decode(value: object) -> object:
        return base64.b64decode(value, validate=True) if isinstance(value, str) else value

    return schemas.no_info_before_validator_function(
        decode, schemas.bytes_schema(), metadata={"pydantic_js_updates": {"format": "byte"}}
    )


def _expect(value: object, kind: type) -> None:
    """Refuse a value of another class, so that a union goes on to its next member."""
    if not isinstance(value, kind):
        raise PydanticSerializationUnexpectedValue(f"Expected {kind.__name__}, not {type(value).__name__}.")
