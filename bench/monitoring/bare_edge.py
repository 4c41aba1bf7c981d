"""The command line, with an edge that gives no ids and reports no requests."""

from unittest import mock

from trunkline_cli.main import main

if __name__ == "__main__":
    with mock.patch("trunkline_edge.server.RequestLog", lambda app, _telemetry: app):
        main()
