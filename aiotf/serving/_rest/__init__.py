"""TF Serving's REST API, for any ASGI server on asyncio or trio."""
