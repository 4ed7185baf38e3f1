"""What a PostgreSQL URL asks for. Each option is obeyed, harmless to leave out, or refused."""

import os
import random
import re
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import quote

from tarry.errors import StoreError
from tarry.store.backend import PATIENCE_SECONDS
from tarry.store.postgres.options import gather, unreadable

_FOR_ASYNCPG = {
    *("user", "password", "passfile", "dbname", "application_name", "options", "krbsrvname"),
    *("gsslib", "sslmode", "sslrootcert", "sslcert", "sslkey", "sslpassword", "sslcrl"),
    *("sslnegotiation", "ssl_min_protocol_version", "ssl_max_protocol_version"),
    "target_session_attrs",
}
# Without these, a connection is as safe and goes to the same place. Most are other drivers'.
_HARMLESS = {
    *("client_encoding", "sslsni", "sslcompression", "gssdelegation", "max_protocol_version"),
    *("schema", "pgbouncer", "connection_limit", "pool_timeout", "prepared_statement_cache_size"),
    *("supa", "sslkeylogfile"),
}
# The values that can be obeyed, where others cannot. The first is libpq's default.
_CHOICES = {
    "channel_binding": ("prefer", "disable", "require"),
    "gssencmode": ("prefer", "disable"),
    "load_balance_hosts": ("disable", "random"),
    "sslcertmode": ("allow",),
    "min_protocol_version": ("3.0",),
    "replication": ("false", "off", "no", "0"),
}
_SSL_MODES = ("prefer", "disable", "allow", "require", "verify-ca", "verify-full")
_WRITABLE = ("any", "read-write", "primary")
# Any other name goes to the server as a setting, and it refuses a wrong one. That is after the
# password has been sent, which is too late for a demand such as these.
_DEMANDS = ("ssl", "gss", "krb", "require", "channel", "scram", "oauth")
# Well within the idle time after which a NAT or a load balancer forgets a connection.
_TCP = {
    "keepalives": 1,
    "keepalives_idle": 20,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 0,
}


class Server(NamedTuple):
    host: str | None
    port: int | None

    def __str__(self) -> str:
        host = quote(self.host or "", safe=":")
        return (f"[{host}]" if ":" in host else host) + (f":{self.port}" if self.port else "")


@dataclass
class Address:
    name: str  # without the password
    servers: list[Server]  # in the order to try
    options: dict[str, str] = field(repr=False)  # for asyncpg
    tcp: dict[str, int]
    connect_seconds: float  # for each server
    stands_in_for_channel_binding: bool

    def scrub(self, text: str) -> str:
        for secret in filter(None, map(self.options.get, ("password", "sslpassword"))):
            text = text.replace(secret, "***")
        return text


def parse(url: str) -> Address:
    given = gather(url)
    if given.get("sslmode", "prefer") not in _SSL_MODES:
        raise _refusal("sslmode", f"must be one of {', '.join(_SSL_MODES)}")
    given = {name: value for name, value in given.items() if value and name not in _HARMLESS}
    chosen = {name: given.pop(name, values[0]) for name, values in _CHOICES.items()}
    for name, value in chosen.items():
        if value not in _CHOICES[name]:
            raise _refusal(name, f"can only be {' or '.join(_CHOICES[name])} for tarry")
    if given.get("target_session_attrs", "any") not in _WRITABLE:
        raise _refusal("target_session_attrs", "must allow a server that tarry can write to")
    tcp = {name: round(_take_number(given, name, default)) for name, default in _TCP.items()}
    patience = _take_number(given, "connect_timeout", 0) or PATIENCE_SECONDS
    for name in given.keys() & {"ssl_min_protocol_version", "ssl_max_protocol_version"}:
        given[name] = given[name].lower().replace("tls", "TLS")
    needs_binding = chosen["channel_binding"] == "require"
    _settle_verification(given, needs_binding)
    servers = _take_servers(given)
    if needs_binding and any((each.host or "/").startswith("/") for each in servers):
        raise _refusal("channel_binding", "cannot be required of a Unix socket")
    if len(servers) > 1:  # or one connection might write to the primary, and one read a standby
        given["target_session_attrs"] = "read-write"
    if fallback := given.pop("fallback_application_name", None):
        given.setdefault("application_name", fallback)
    for name in given.keys() - _FOR_ASYNCPG:
        if name.lower().startswith(_DEMANDS):
            raise _refusal(name, "is not one that tarry can obey")
    user = f"{quote(given['user'])}@" if "user" in given else ""
    name = f"postgresql://{user}{','.join(map(str, servers))}/{quote(given.get('dbname', ''))}"
    if chosen["load_balance_hosts"] == "random":
        random.Random().shuffle(servers)
    return Address(name.removesuffix("/"), servers, given, tcp, patience, needs_binding)


def _take_number(given: dict[str, str], name: str, default: int) -> float:
    text = given.pop(name, str(default)).strip()
    if not re.fullmatch(r"[-+]?\d{1,9}(\.\d*)?", text):
        raise _refusal(name, "must be a number")
    return max(float(text), 0)


def _settle_verification(given: dict[str, str], needs_binding: bool) -> None:
    """asyncpg has no channel binding. A verified certificate also shuts out a go-between."""
    if needs_binding:
        if given.get("sslmode") == "disable":
            raise _refusal("channel_binding", "cannot be required with sslmode=disable")
        given["sslmode"] = "verify-full"
        if not os.path.exists(os.path.expanduser("~/.postgresql/root.crt")):
            given.setdefault("sslrootcert", "system")
    if given.get("sslrootcert") == "system":
        mode = given.setdefault("sslmode", "verify-full")
        if mode != "verify-full":
            raise _refusal("sslrootcert", "can be system only with sslmode=verify-full")


def _take_servers(given: dict[str, str]) -> list[Server]:
    hosts, ports = given.pop("host", "").split(","), given.pop("port", "").split(",")
    if addresses := given.pop("hostaddr", None):
        if any(hosts) and given.get("sslmode") == "verify-full":
            raise _refusal("hostaddr", "cannot be used where the host's name is verified")
        hosts = addresses.split(",")
    if len(ports) == 1:
        ports *= len(hosts)
    if len(ports) != len(hosts):
        raise _refusal("port", "must give one port, or one for each host")
    if not all(not port or (port.isdecimal() and 0 < int(port[:6]) < 2**16) for port in ports):
        raise unreadable()
    return [
        Server(host or None, int(port) if port else None)
        for host, port in zip(hosts, ports, strict=True)
    ]


def _refusal(option: str, cause: str) -> StoreError:
    return StoreError(f"The PostgreSQL option {option[:40]!r} {cause}.")
