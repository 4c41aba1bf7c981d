"""Log set-up. Log users' text with %r, so that it cannot forge a line."""

import logging


def configure_logging(service: str) -> None:
    """Sends our own INFO and everyone's warnings to standard error, under the service's name."""
    logging.basicConfig(format=f"%(asctime)s {service} %(levelname)s %(message)s", datefmt="%H:%M:%S")
    for package in ("cli", "edge", "inference", "runtime", "toolbroker"):
        logging.getLogger(f"trunkline_{package}").setLevel(logging.INFO)
