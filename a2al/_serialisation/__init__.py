"""What lets pydantic, FastAPI and LangGraph serialise the public values, with none of them imported first.

Start at `hooks`, which chooses the values among a package's public classes and gives them their hooks.

- `fields` gives a value's fields in a form that JSON or MessagePack can hold.
- `pydantic_schemas` describes a value to pydantic. It is imported only when pydantic asks.
- `fastapi_encoders` tells FastAPI how to encode what a route returns when it has no annotation.
"""
