"""`batchserver --config FILE`."""

import argparse

from batchserver.cli.options import add_config, config_of
from batchserver.cli.tags import add_tag_to_read, pinned_to_tag
from batchserver.serving.supervisor import Supervisor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        "--host", help="default 127.0.0.1; others need `batchserver credentials`, or --insecure"
    )
    parser.add_argument("--port", help="default 50051; 0 picks a free one")
    parser.add_argument("--workers", help="default auto: one for each usable core")
    parser.add_argument(
        "--insecure",
        action="store_const",
        const=True,
        help="serve without TLS, and to anyone unless a token is set",
    )
    parser.add_argument(
        "--register", metavar="FOLDER", help="list this server where clients watch dir:FOLDER"
    )
    add_tag_to_read(parser)


def run(arguments: argparse.Namespace) -> None:
    keys = {key: getattr(arguments, key) for key in ("host", "port", "workers", "insecure", "register")}
    config = pinned_to_tag(config_of(arguments, **keys), arguments.tag)
    supervisor = Supervisor(config)
    status_page = None
    if config.server.status_port is not None:
        # Imported late, because the workers cannot start until this process has done its imports.
        from batchserver.status.web import serving_status

        status_page = serving_status(config, supervisor.host_address, supervisor.security, supervisor.state)
    supervisor.run(status_page)
