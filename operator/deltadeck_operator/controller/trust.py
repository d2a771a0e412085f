"""Has the API server trust this replica's certificate, where the chart cannot see to that.

`helm template` makes a new CA at each rendering, and knows nothing of the one before. A bundle with
only the new CA would refuse every pod until the replicas had been replaced. So such a rendering
leaves the bundle out, and each replica adds its own CA to those that are there.
"""

import asyncio
import base64
import logging
import re

from deltadeck_operator.api.names import Manifest
from deltadeck_operator.controller.client import FAILURES, Api

log = logging.getLogger(__name__)

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")
_KEPT = 8
_PERIOD_SECONDS = 10


def with_authority(configuration: Manifest, authority: str) -> Manifest | None:
    """The webhook configuration with this CA in each bundle. None if it is there already."""
    (ours,), hooks = _CERTIFICATE.findall(authority), []
    for hook in configuration["webhooks"]:
        client = hook["clientConfig"]
        trusted = _CERTIFICATE.findall(base64.b64decode(client.get("caBundle", "")).decode())
        if ours not in trusted:
            bundle = "\n".join([*trusted, ours][-_KEPT:]) + "\n"
            client = client | {"caBundle": base64.b64encode(bundle.encode()).decode()}
        hooks.append(hook | {"clientConfig": client})
    return None if hooks == configuration["webhooks"] else configuration | {"webhooks": hooks}


async def publish(api: Api, name: str, authority: str) -> bool:
    """Returns whether the configuration `name` trusts the CA now."""
    try:
        configuration = await api.call("GET", "mutatingwebhookconfigurations", name)
        if changed := with_authority(configuration, authority):
            await api.call("PUT", "mutatingwebhookconfigurations", name, changed)
    except FAILURES as error:
        log.info("the CA was not published: %r", error)
        return False
    return True


async def keep_published(api: Api, name: str, authority: str) -> None:
    """A tool that replaces the configuration, and does not patch it, empties the bundle."""
    while True:
        await asyncio.sleep(_PERIOD_SECONDS)
        await publish(api, name, authority)
