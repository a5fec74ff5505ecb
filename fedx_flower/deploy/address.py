"""Where sites reach the server."""

import ipaddress
import re
from contextlib import suppress
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from fedx_flower.errors import FedXError

DEFAULT_PORT = 8443
LOOPBACK = "127.0.0.1"
_HOST_NAME = re.compile(r"([a-z0-9_][a-z0-9_-]*\.)*(?!\d+$)[a-z0-9][a-z0-9_-]*")


class Address(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    host: str
    port: Annotated[int, Field(ge=1, le=65535)]

    @field_validator("host")
    @classmethod
    def _check_host(cls, host: str) -> str:
        if (number := as_ip(host)) is None:
            host = host.lower().removesuffix(".").encode("idna").decode()
            if _HOST_NAME.fullmatch(host):
                return host
        elif not (number.is_unspecified or number.is_multicast or "%" in host):
            return str(number)
        raise ValueError("sites cannot dial this host")

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a name or an IP address, with or without a port and `https://`."""
        text = text.strip()
        if as_ip(text) is not None and ":" in text:
            text = f"[{text}]"
        with suppress(ValueError, ValidationError):
            url = urlsplit(text if "://" in text else f"https://{text}")
            extras = url.path.strip("/") or url.query or url.fragment or "@" in url.netloc
            if url.scheme == "https" and url.hostname and not extras and text.isprintable():
                return cls(host=url.hostname, port=DEFAULT_PORT if url.port is None else url.port)
        raise FedXError(
            f"{text!r} is no address that sites can dial. Give the server's name or IP address, "
            "as fl.example.org or 192.0.2.7:8443."
        )

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        return ipaddress.ip_address(host)
    return None
