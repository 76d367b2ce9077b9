"""TF Serving's gRPC API, on asyncio. Only this package needs the `grpc` extra."""
