"""The REST and gRPC server."""
