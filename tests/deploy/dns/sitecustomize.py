"""Stands in for a container's DNS: TEST_HOSTS holds names and their addresses, as JSON."""

import json
import os

import uvloop

HOSTS = json.loads(os.environ["TEST_HOSTS"])
look_up = uvloop.Loop.getaddrinfo


async def getaddrinfo(loop, host, *args, **options):
    return [row for each in HOSTS.get(host, [host]) for row in await look_up(loop, each, *args, **options)]


uvloop.Loop.getaddrinfo = getaddrinfo
