"""The options that a PostgreSQL URL gives, gathered as libpq gathers them."""

import configparser
import os
import re
from pathlib import Path
from urllib.parse import unquote, unquote_plus

from tarry.errors import StoreError

_URL = re.compile(
    r"(?P<scheme>[^:]+)://(?:(?P<user>[^:/?#]*)(?::(?P<password>[^/?#]*))?@)?"
    r"(?P<hosts>[^/?#@]*)(?:/(?P<dbname>[^?#@]*))?(?:\?(?P<query>[^#]*))?"
)
_HOST = re.compile(r"(?:\[(?P<bracketed>[^\]]+)\]|(?P<plain>[^\[\]:]*))(?::(?P<port>\d*))?")
_SYNONYMS = {"database": "dbname", "ssl": "sslmode", "requiressl": "sslmode"}
_SSL_FLAGS = {"true": "require", "1": "require", "false": "disable", "0": "prefer"}
# asyncpg reads the variables of the other options itself.
_VARIABLES = {
    name: f"PG{name.upper().replace('_', '')}"
    for name in (
        *("host", "hostaddr", "port", "user", "service", "options", "sslmode", "sslrootcert"),
        *("sslcert", "sslkey", "sslcrl", "sslcrldir", "sslcertmode", "channel_binding"),
        *("ssl_min_protocol_version", "ssl_max_protocol_version", "gssencmode", "require_auth"),
        *("requirepeer", "target_session_attrs", "load_balance_hosts"),
    )
} | {
    "dbname": "PGDATABASE",
    "application_name": "PGAPPNAME",
    "connect_timeout": "PGCONNECT_TIMEOUT",
}


def unreadable() -> StoreError:
    return StoreError(
        "The PostgreSQL URL cannot be read. Its form is "
        "postgresql://user:password@host:5432/database, with any of / ? # @ in the password "
        "written as %2F %3F %23 %40."
    )


def gather(url: str) -> dict[str, str]:
    """The query overrides the rest of the URL, that its service, and that the environment."""
    environment = {name: os.environ.get(variable) for name, variable in _VARIABLES.items()}
    inherited = {name: value for name, value in environment.items() if value}
    if os.environ.get("PGREQUIRESSL", "").startswith("1"):
        inherited.setdefault("sslmode", "require")
    own = _of_url(url)
    service = (inherited | own).get("service")
    return inherited | (_of_service(service) if service else {}) | own | {"service": ""}


def _of_url(url: str) -> dict[str, str]:
    parts = _URL.fullmatch(url)
    if parts is None or (
        "@" in (parts["query"] or "") and ":" in parts["hosts"] and parts["dbname"] is None
    ):  # a ? in the password
        raise unreadable()
    options = {name: unquote(parts[name]) for name in ("user", "password", "dbname") if parts[name]}
    options |= _of_hosts(parts["hosts"].split(","))
    is_sqlalchemys = "+" in parts["scheme"]
    decode, hosts = unquote_plus if is_sqlalchemys else unquote, []
    for pair in filter(None, (parts["query"] or "").split("&")):
        name, has_value, value = map(decode, pair.partition("="))
        if not has_value:
            raise unreadable()
        if name == "host":
            hosts.append(value)
        options[_SYNONYMS.get(name, name)] = (
            _SSL_FLAGS.get(value, value) if name in ("ssl", "requiressl") else value
        )
    # libpq takes the last `host=`, which has no port. SQLAlchemy lists servers so.
    listed = ",".join(hosts).split(",")
    if any(each.count(":") == 1 or "]" in each for each in listed if not each.startswith("/")):
        options |= _of_hosts(listed)
    elif hosts and is_sqlalchemys:
        options["host"] = ",".join(hosts)
    return options


def _of_hosts(entries: list[str]) -> dict[str, str]:
    hosts, ports = [], []
    for entry in entries:
        if (found := _HOST.fullmatch(entry)) is None:
            raise unreadable()
        hosts.append(unquote(found["bracketed"] or found["plain"]))
        ports.append(found["port"] or "")
    return {name: ",".join(each) for name, each in (("host", hosts), ("port", ports)) if any(each)}


def _of_service(name: str) -> dict[str, str]:
    paths = [os.environ.get("PGSERVICEFILE") or os.path.expanduser("~/.pg_service.conf")]
    if folder := os.environ.get("PGSYSCONFDIR"):
        paths.append(str(Path(folder, "pg_service.conf")))
    for path in paths:
        services = configparser.ConfigParser(interpolation=None, strict=False)
        try:
            services.read(path, "utf-8")
        except (configparser.Error, UnicodeError):  # which would quote a line, such as a password
            raise StoreError(f"The PostgreSQL service file {path} cannot be read.") from None
        if services.has_section(name):
            return dict(services[name])
    raise StoreError(f"The PostgreSQL service {name!r} is not defined in {' or '.join(paths)}.")
