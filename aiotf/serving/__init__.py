"""A server with TensorFlow Serving's REST and gRPC APIs and its config files. Start with `create_app`."""

from aiotf._util.extras import needs_extra
from aiotf._util.public import publish

with needs_extra("serve", "Serving"):
    from aiotf.serving._app import App, create_app
    from aiotf.serving._catalog.config import ModelConfig

__all__ = ["App", "ModelConfig", "create_app"]

publish(globals())
