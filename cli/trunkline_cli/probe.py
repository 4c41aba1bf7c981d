"""`python -m trunkline_cli.probe ADDRESS`: a container's health check, for an HTTP URL or a gRPC address."""

import sys

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from trunkline_cli import edge_client


def probe(address: str) -> str | None:
    """Says what is wrong, if anything is."""
    try:
        if address.startswith("http://"):
            edge_client.get(address, None, use_proxy=False)
            return None
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            check = health_pb2_grpc.HealthStub(channel).Check
            status = check(health_pb2.HealthCheckRequest(), timeout=edge_client.TIMEOUT_SECONDS).status
    except (OSError, grpc.RpcError) as error:
        return f"{address}: {error}"
    return None if status == health_pb2.HealthCheckResponse.SERVING else f"{address} is not serving"


if __name__ == "__main__":
    sys.exit(probe(sys.argv[1]))
