"""What the command line, the scorer and the server may ask of a `Model` beyond its public methods. Nothing is run."""

from typing import Any

from aiotf._model.model import Model
from aiotf._model.signature import Signature


def find_signature(model: Model, name: Any) -> tuple[str, Signature]:
    """The signature that `model.predict(signature=name)` would run, with its name. None or "" means the default.

    It raises what that call would: there is no such signature, the signature cannot run, or the model is closed.
    """
    endpoint = model._lifetime.endpoint(None if name == "" else name)
    return endpoint.name, endpoint.signature


def require_open(model: Model) -> None:
    """Raise `ClosedError` if the model is closed or closing."""
    model._lifetime.require_open()
