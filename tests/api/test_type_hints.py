"""Tools that read annotations work on the public classes, though those say they are from another module."""

import importlib
import inspect
import typing

import pytest


@pytest.mark.parametrize("name", ["a2al", "a2al.blocking", "a2al.transports", "a2al.tasks", "a2al.coalition"])
def test_the_annotations_of_every_public_class_can_be_resolved(name):
    module = importlib.import_module(name)
    for item in module.__all__:
        value = getattr(module, item)
        if inspect.isclass(value):
            typing.get_type_hints(value)
