"""Servers on loopback that play a broker as far as its login."""

import asyncio
import shutil
import ssl
import struct
import subprocess
from contextlib import asynccontextmanager, suppress

import psutil
import pytest

from tests.testbed.cluster import PATIENCE, within

METADATA, SASL_HANDSHAKE, API_VERSIONS, INIT_PRODUCER_ID, SASL_AUTHENTICATE = 3, 17, 18, 22, 36

fails_a_handshake = pytest.mark.filterwarnings("ignore:unclosed <ssl.SSLSocket:ResourceWarning")
"""When a TLS handshake fails, paho drops its socket unclosed, and nobody else can reach it."""


@asynccontextmanager
async def serving(handle, tls=None):
    writers = []

    async def serve(reader, writer):
        writers.append(writer)
        with suppress(OSError, asyncio.IncompleteReadError):
            await handle(reader, writer)

    server = await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls)
    port = server.sockets[0].getsockname()[1]

    def is_closed():
        """A connection that is still in its TLS handshake has no writer yet."""
        while writers:
            writers.pop().transport.abort()
        return all(each.laddr.port != port for each in psutil.Process().net_connections("tcp"))

    try:
        yield port
    finally:
        server.close()
        assert await within(PATIENCE, is_closed)


def mqtt_broker(heard):
    """It refuses the password."""

    async def handle(reader, writer):
        heard.extend(await reader.read(2**16))
        writer.write(b"\x20\x03\x00\x86\x00")

    return handle


def kafka_broker(heard, advertised=None):
    """It refuses the password; or else takes it, and gives `advertised` as its own name."""

    def text(value):
        return struct.pack("!h", len(value)) + value.encode()

    async def handle(reader, writer):
        keys = METADATA, SASL_HANDSHAKE, API_VERSIONS, INIT_PRODUCER_ID, SASL_AUTHENTICATE
        while True:
            request = await reader.readexactly(int.from_bytes(await reader.readexactly(4)))
            heard.extend(request)
            key, version = struct.unpack_from("!hh", request)
            if key == API_VERSIONS:
                versions = (struct.pack("!hhh", each, 0, each == SASL_HANDSHAKE) for each in keys)
                reply = struct.pack("!hi", 35 if version else 0, len(keys)) + b"".join(versions)
            elif key == SASL_HANDSHAKE:
                reply = struct.pack("!hi", 0, 1) + text("PLAIN")
            elif key == SASL_AUTHENTICATE:
                reply = struct.pack("!h", 0 if advertised else 58) + text("no") + bytes(4)
            elif key == INIT_PRODUCER_ID:
                reply = bytes(16)
            else:
                port = writer.get_extra_info("sockname")[1]
                reply = struct.pack("!ii", 1, 1) + text(advertised) + struct.pack("!i", port)
                reply += (
                    struct.pack("!ih", 1, 0) + text("t") + struct.pack("!ih6i", 1, 0, 0, *[1] * 5)
                )
                reply += bytes(500)  # librdkafka sizes its tables by the length
            writer.write(struct.pack("!i", 4 + len(reply)) + request[4:8] + reply)

    return handle


def privately_certified(folder):
    """A server's context, from the authority "ca" as openssl makes one. "other" signs nothing."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    new = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN={0} -out {0} -keyout {0}.key"
    signed = " -CA ca -CAkey ca.key -addext subjectAltName=IP:127.0.0.1"
    for command in (new.format("ca"), new.format("other"), new.format("server") + signed):
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server", folder / "server.key")
    return context
