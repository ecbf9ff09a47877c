"""Bringing a limit within a test's reach."""


def lower(monkeypatch, module, name, shipped, to):
    assert getattr(module, name) == shipped
    monkeypatch.setattr(module, name, to)
