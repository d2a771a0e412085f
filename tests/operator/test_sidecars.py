import asyncio

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from deltadeck.reports import SidecarStatus
from deltadeck_operator.api.pods import Pod
from deltadeck_operator.controller.polling import Poller
from tests.operator.objects import admit, new_pod, resource


async def steps_heard(*replies):
    """The step that the operator knows after each poll of a pod that gives these replies."""
    remaining, heard = list(replies), []

    async def status(_):
        return web.Response(body=remaining.pop(0))

    application = web.Application()
    application.router.add_get("/status", status)
    async with TestServer(application) as server, aiohttp.ClientSession() as session:
        body = admit(new_pod(), resource(sidecar={"port": server.port}))
        body["metadata"]["uid"], body["status"] = "uid", {"podIP": server.host}
        sidecars = Poller(session, SidecarStatus)
        while remaining:
            await sidecars.poll({"uid": Pod(body).url(Pod(body).sidecar, "/status")})
            heard.append(sidecars.replies["uid"].last_step)
        await sidecars.poll({})
        assert not sidecars.replies
    return heard


@pytest.mark.parametrize(
    "bad",
    [b"<html>", b'{"last_step": "x"}', b'{"last_step": 9}' + b" " * 2**21],
    ids=["not JSON", "wrong type", "too large"],
)
def test_a_bad_reply_leaves_the_last_good_one(bad):
    newer = b'{"last_step": 2, "a_field_of_a_later_release": 1}'
    assert asyncio.run(steps_heard(b'{"last_step": 1}', bad, newer)) == [1, 1, 2]
