"""TLS between the services. gRPC says nothing useful about a bad file, so `ssl` reads each one first."""

import ssl
from pathlib import Path

import grpc

from trunkline_runtime.config.services import ServicesConfig
from trunkline_runtime.errors import StartupError
from trunkline_runtime.files import read_text


def server_credentials(settings: ServicesConfig) -> grpc.ServerCredentials:
    certificate, key = settings.tls_certificate_file, settings.tls_key_file
    if not (certificate and key):
        raise StartupError("To listen with TLS, set `tls_certificate_file` and `tls_key_file` in [services].")
    pair = read_text(Path(key)).encode(), read_text(Path(certificate)).encode()
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except ssl.SSLError as error:
        raise StartupError(f"{certificate} and {key} are no PEM certificate with its plain key.") from error
    return grpc.ssl_server_credentials([pair])


def channel_credentials(settings: ServicesConfig) -> grpc.ChannelCredentials:
    path = Path(str(settings.tls_ca_file or settings.tls_certificate_file))
    trusted = read_text(path).encode()
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError as error:
        raise StartupError(f"{path} holds no PEM certificate.") from error
    return grpc.ssl_channel_credentials(trusted)
