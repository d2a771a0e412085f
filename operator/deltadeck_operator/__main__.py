"""Runs the operator in its pod."""

import asyncio
import logging
import shutil
from pathlib import Path
from typing import Any, cast

import aiohttp
import kopf
from kubernetes.aio.client import ApiClient
from kubernetes.aio.config import load_incluster_config
from prometheus_client import REGISTRY, start_http_server

from deltadeck_operator.api import names
from deltadeck_operator.controller import handlers, trust
from deltadeck_operator.controller.config import (
    HEALTH_PORT,
    METRICS_PORT,
    Config,
    parse_arguments,
)
from deltadeck_operator.controller.metrics import Resources
from deltadeck_operator.controller.supervisor import Supervisor


def _settings(config: Config, certificates: Path) -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # Scanning needs the right to watch namespaces and CRDs.
    settings.watching.label_selectors[handlers.PODS] = names.CHECKPOINT
    settings.watching.label_selectors[handlers.JOBS] = names.MERGE
    settings.watching.label_selectors[handlers.DEPLOYMENTS] = names.SERVING
    # A watch that a proxy drops in silence would otherwise never be noticed.
    settings.watching.server_timeout = 240
    settings.watching.client_timeout = 270
    settings.watching.connect_timeout = 30
    # The chart owns the webhook configuration, which therefore outlives every replica.
    settings.admission.server = kopf.WebhookServer(
        port=config.webhook_port,
        certfile=certificates / "tls.crt",
        pkeyfile=certificates / "tls.key",
    )
    return settings


async def serve(config: Config) -> None:
    load_incluster_config()
    unlimited = aiohttp.TCPConnector(limit=0)  # Or pods that hang would hold up those that answer.
    async with ApiClient() as client, aiohttp.ClientSession(connector=unlimited) as session:
        supervisor = Supervisor(client, session, config)
        # kopf looks for the CRD once. This fails until it is served, and the pod is restarted.
        await supervisor.api(next(iter(config.namespaces), config.own_namespace)).labelled(
            "deltacheckpoints", names.CHECKPOINT, ""
        )
        REGISTRY.register(Resources(supervisor.statuses))
        start_http_server(METRICS_PORT, config.any_address)
        host = "[::]" if config.any_address == "::" else config.any_address
        certificates, tasks = config.certificates, []
        if config.publish_to:
            # kopf would take up a renewed file, whose CA no replica may have published yet.
            certificates = Path("/dev/shm/certificates")
            shutil.copytree(config.certificates / "..data", certificates, dirs_exist_ok=True)
            authority = (certificates / "ca.crt").read_text()
            publication = supervisor.api(""), config.publish_to, authority
            while not await trust.publish(*publication):  # No request may come here before.
                await asyncio.sleep(1)
            tasks.append(asyncio.create_task(trust.keep_published(*publication)))
        tasks.append(asyncio.create_task(supervisor.campaign()))
        try:
            await kopf.operator(
                settings=_settings(config, certificates),
                memo=kopf.Memo(supervisor=supervisor),
                standalone=True,
                # kopf's default looks up the user's name, and our uid has none.
                identity=cast(Any, config.identity),
                clusterwide=not config.namespaces,
                namespaces=config.namespaces,
                liveness_endpoint=f"http://{host}:{HEALTH_PORT}/healthz",
            )
        finally:
            for task in tasks:
                task.cancel()
            await supervisor.resign()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    for chatty in ("kopf.objects", "aiohttp.access"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
    asyncio.run(serve(parse_arguments()))
