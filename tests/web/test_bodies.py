"""A request's body arrives whole or is refused, and a form is read as its sender meant it."""

import asyncio
import socket

import httpx
import pytest
import uvicorn

import tarry
from tests.support.http import caller, head, listening, raw_caller, status_line
from tests.support.waiting import result, until_logged

OFFER = "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk"
FRAMINGS = pytest.mark.parametrize(
    ("framing", "sent"),
    [("Content-Length: 4", b"paid"), ("Transfer-Encoding: chunked", b"4\r\npaid\r\n0\r\n\r\n")],
)


@pytest.fixture
async def waiting(wf, sqlite_store):
    """A run that gives the bodies of two requests, and its token."""

    @wf.workflow
    async def collect() -> list[bytes]:
        async with tarry.webhook() as hook:
            return [(await hook).body for _ in range(2)]

    async with tarry.Worker(wf, sqlite_store, grace=0):
        run = await tarry.start(collect)
        yield run, (await until_logged(run, "hook_created"))[0].token


@FRAMINGS
async def test_offer_of_an_upgrade_is_declined_and_the_body_kept(waiting, framing, sent):
    run, token = waiting
    request = head(token, *OFFER, framing) + sent
    patient = head(token, *OFFER, framing, "Expect: 100-continue")
    async with (
        listening(tarry.web.serve_webhooks) as http,
        raw_caller(http, request + patient) as (reader, writer),
    ):
        assert await status_line(reader) == 202
        await reader.readuntil(b"100 Continue\r\n\r\n")
        writer.write(sent)
        assert await status_line(reader) == 202
    assert await result(run) == [b"paid", b"paid"]


async def test_request_for_a_tunnel_is_refused():
    async with (
        listening(tarry.web.serve_webhooks) as http,
        raw_caller(http, b"CONNECT /x HTTP/1.1\r\nhost: localhost\r\n\r\n") as (reader, _),
    ):
        assert await status_line(reader) == 400


@FRAMINGS
async def test_body_that_a_host_apps_server_drops_is_never_accepted(waiting, framing, sent):
    run, token = waiting
    config = uvicorn.Config(tarry.web.webhooks(), log_config=None, lifespan="off", http="httptools")
    host = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with caller(listener.getsockname()[1]) as http:
            hosting = asyncio.create_task(host.serve([listener]))
            async with raw_caller(http, head(token, *OFFER, framing) + sent) as (reader, _):
                assert await status_line(reader) in (202, 400)
            for _ in range(2):
                await http.post(f"/{token}", content=b"paid")
            host.should_exit = True
            await hosting
    assert await result(run) == [b"paid", b"paid"]


async def test_body_shorter_than_announced_is_refused(waiting):
    transport = httpx.ASGITransport(tarry.web.webhooks())
    async with httpx.AsyncClient(transport=transport, base_url="http://app") as http:
        short = await http.post(f"/{waiting[1]}", content=b"pa", headers={"content-length": "4"})
    assert (short.status_code, "shorter" in short.text) == (400, True)


def form(body, content_type):
    headers = {"Content-Type": content_type} if content_type else {}
    return tarry.WebhookRequest(body=body, raw_headers=headers).form()


def part(value, *headers):
    lines = ["--b", 'Content-Disposition: form-data; name="to"', *headers, "", ""]
    return "\r\n".join(lines).encode() + value + b"\r\n"


URL_ENCODED, MULTIPART = "application/x-www-form-urlencoded", "multipart/form-data; boundary=b"
END = b"--b--\r\n"


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        (b"to=x&to=Zo%C3%AB+B", None),
        (b"to=Zo\xc3\xab+B", URL_ENCODED),
        (b"to=Zo%EB+B", f'{URL_ENCODED.upper()}; Charset="ISO-8859-1"'),
        (part(b"x") + part(b"Zo\xc3\xab B") + END, MULTIPART),
        (part(b"Zo\xeb B") + END, f"{MULTIPART}; charset=windows-1252"),
        (part(b"Zo\xeb B", "Content-Type: text/plain; charset=latin-1") + END, MULTIPART),
    ],
)
def test_form_is_read_by_its_content_type_and_charset(body, content_type):
    assert form(body, content_type) == {"to": "Zoë B"}


def test_form_leaves_out_files_and_has_no_limit_of_its_own():
    fields = {f"field{n}": "é" * (2**20 if n == 0 else n % 2) for n in range(3000)}
    sent = httpx.Request("POST", "http://app", data=fields, files={"scan": b"\xff" * 2**21})
    assert form(sent.read(), sent.headers["content-type"]) == fields


@pytest.mark.parametrize(
    ("body", "content_type", "cause"),
    [
        (b'{"to": "a=b"}', "application/json", "'application/json', and not a form"),
        (b"to=Zo%EB", URL_ENCODED, "charset, 'utf-8'"),
        (b"to=x", f"{URL_ENCODED}; charset=rot13", "charset, 'rot13'"),
        (part(b"cut"), MULTIPART, "ends before"),
        (b"to=x", MULTIPART, "boundary"),
        (part(b"x") + END, "multipart/form-data", "boundary"),
    ],
)
def test_what_is_no_form_is_refused(body, content_type, cause):
    with pytest.raises(ValueError, match=cause):
        form(body, content_type)


@pytest.mark.parametrize(
    "body",
    [b"to=Zo%EB&charset=windows-1252", b"_charset_=latin1&to=Zo%EB", b"to=Zo%C3%AB&charset=hex"],
)
def test_form_may_name_its_charset_in_a_field(body):
    assert form(body, URL_ENCODED)["to"] == "Zoë"
