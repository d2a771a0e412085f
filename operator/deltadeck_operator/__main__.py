"""Runs the operator in its pod."""

import asyncio
import logging
from typing import Any, cast

import aiohttp
import kopf
from kubernetes.aio.client import ApiClient
from kubernetes.aio.config import load_incluster_config
from prometheus_client import REGISTRY, start_http_server

from deltadeck_operator.api import names
from deltadeck_operator.controller import handlers
from deltadeck_operator.controller.config import (
    HEALTH_PORT,
    METRICS_PORT,
    WEBHOOK_PORT,
    Config,
    parse_arguments,
)
from deltadeck_operator.controller.metrics import Resources
from deltadeck_operator.controller.supervisor import Supervisor


def _settings(config: Config) -> kopf.OperatorSettings:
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
        port=WEBHOOK_PORT,
        certfile=config.certificates / "tls.crt",
        pkeyfile=config.certificates / "tls.key",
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
        start_http_server(METRICS_PORT)
        campaign = asyncio.create_task(supervisor.campaign())
        try:
            await kopf.operator(
                settings=_settings(config),
                memo=kopf.Memo(supervisor=supervisor),
                standalone=True,
                # kopf's default looks up the user's name, and our uid has none.
                identity=cast(Any, config.identity),
                clusterwide=not config.namespaces,
                namespaces=config.namespaces,
                liveness_endpoint=f"http://0.0.0.0:{HEALTH_PORT}/healthz",
            )
        finally:
            campaign.cancel()
            await supervisor.resign()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    for chatty in ("kopf.objects", "aiohttp.access"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
    asyncio.run(serve(parse_arguments()))
