"""A server with TensorFlow Serving's APIs and config files, built on aiotf's public API alone.

`_catalog` holds the models by name, `_served` chooses the versions of one, and `_versions` loads and closes them.
`_rest` and `_grpc` are two ways in to the same catalog. All of it runs on the caller's loop, but for reading folders
and converting large messages. One `Model` holds one version for life, so a request knows which version answers it.
"""

from aiotf._util.extras import needs_extra
from aiotf._util.public import publish

with needs_extra("serve", "Serving"):
    from aiotf.serving._app import App, create_app
    from aiotf.serving._catalog.config import ModelConfig

__all__ = ["App", "ModelConfig", "create_app"]

publish(globals())
