"""A PostgreSQL URL, as people paste it, turned into what asyncpg takes."""

from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from tarry.errors import StoreError
from tarry.store.backend import PATIENCE_SECONDS

# libpq's and other drivers' options, which asyncpg would send to the server as settings.
_IGNORED = {
    *("channel_binding", "gssencmode", "keepalives", "keepalives_idle", "keepalives_interval"),
    *("keepalives_count", "tcp_user_timeout", "fallback_application_name", "sslsni", "schema"),
    *("pgbouncer", "connection_limit", "pool_timeout", "prepared_statement_cache_size", "supa"),
}


class Address(NamedTuple):
    dsn: str
    name: str  # without the password
    connect_seconds: float
    secrets: list[str]

    def scrub(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "***")
        return text


def parse(url: str) -> Address:
    try:
        parts = urlsplit(url)
        options = dict(parse_qsl(parts.query))
        seconds = float(options.pop("connect_timeout", 0)) or PATIENCE_SECONDS
        login, _, hosts = parts.netloc.rpartition("@")
        if parts.fragment or "@" in parts.path or not url.partition(":")[2].startswith("//"):
            raise ValueError
        if "@" in parts.query and ":" in hosts and not parts.path:  # a ? in the password
            raise ValueError
        for host in hosts.split(","):
            urlsplit(f"//{host}").port  # noqa: B018
    except ValueError:
        raise StoreError(
            "The PostgreSQL URL cannot be read. Its form is "
            "postgresql://user:password@host:5432/database, with any of / ? # @ in the password "
            "written as %2F %3F %23 %40."
        ) from None
    if "ssl" in options:
        mode = options.pop("ssl")
        options.setdefault("sslmode", {"true": "require", "false": "disable"}.get(mode, mode))
    query = urlencode({key: value for key, value in options.items() if key not in _IGNORED})
    user, _, password = login.partition(":")
    secrets = [password, unquote(password), options.get("password"), options.get("sslpassword")]
    login = f"{login.replace('@', '%40')}@" if login else ""
    return Address(
        f"postgresql://{login}{hosts}{parts.path}?{query}",
        f"postgresql://{user}{'@' if user else ''}{hosts}{parts.path}",
        seconds,
        [secret for secret in secrets if secret],
    )
