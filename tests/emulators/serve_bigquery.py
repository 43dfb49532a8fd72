"""Serve bqemulator on the loopback port in the first argument."""

import sys

from bqemulator.config import Settings
from bqemulator.server import run_forever
from bqemulator.storage.engine import DuckDBEngine


def disable_extension_downloads(engine):
    engine._connection.execute("SET autoinstall_known_extensions = false")


# No query uses GEOGRAPHY, whose DuckDB extension the emulator would download.
DuckDBEngine._load_spatial = disable_extension_downloads
run_forever(
    Settings(
        rest_port=int(sys.argv[1]),
        grpc_port=0,
        enable_format_extensions=False,
        metrics_enabled=False,
        log_level="warning",
    )
)
