"""The server's folder and a site's. docs/deployment.md describes them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import tomli_w
from filelock import FileLock
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from fedx_flower.app.settings_file import as_path
from fedx_flower.deploy.address import Address
from fedx_flower.errors import FedXError
from fedx_flower.files import PRIVATE_FILE_MODE, write_atomically
from fedx_flower.parsing import check_file_size, read_toml

FORMAT_VERSION = 1
MANIFEST = "deployment.toml"
AUTHORITY, CERTIFICATE, SERVER_KEY, NODE_KEY = "ca.crt", "server.crt", "server.key", "node.key"
_MAX_FILE_BYTES = 2**20


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Member(_Record):
    """A site, as the server knows it. Numbers are never used twice."""

    name: str
    number: int
    public_key: str


class ServerManifest(_Record):
    format_version: int = FORMAT_VERSION
    role: Literal["server"] = "server"
    next_number: int = 0
    address: Address
    sites: list[Member] = []


class SiteManifest(_Record):
    format_version: int = FORMAT_VERSION
    role: Literal["site"] = "site"
    name: str
    number: int = Field(ge=0)
    address: Address


Manifest = ServerManifest | SiteManifest
_EITHER = TypeAdapter[Manifest](Annotated[Manifest, Field(discriminator="role")])


@dataclass(frozen=True)
class Folder:
    path: Path

    def read(self) -> Manifest:
        file = self.path / MANIFEST
        if not file.is_file():
            raise FedXError(
                f"{self.path} has no {MANIFEST}. Go to the server's folder or a site's, as "
                "`fedx deploy init` wrote it, or name it with --folder."
            )
        try:
            values = read_toml(file)
            if (version := values.get("format_version")) != FORMAT_VERSION:
                raise FedXError(
                    f"{file} has format version {version}, and this release reads {FORMAT_VERSION}."
                )
            return _EITHER.validate_python(values)
        except ValidationError as error:
            places = (".".join(map(str, e["loc"][1:])) or "role" for e in error.errors())
            faults = (f"{at}: {e['msg']}" for at, e in zip(places, error.errors(), strict=True))
            raise FedXError(f"{file} is damaged. {'; '.join(faults)}.") from None

    def server(self) -> ServerManifest:
        if isinstance(manifest := self.read(), SiteManifest):
            raise FedXError(f"{self.path} is a site's folder. Do this in the server's.")
        return manifest

    def save(self, manifest: Manifest) -> None:
        write_private(self.path / MANIFEST, tomli_w.dumps(manifest.model_dump()).encode())

    def state(self, name: str) -> Path:
        """Return the path of a file that the running service keeps."""
        (self.path / "state").mkdir(mode=0o700, exist_ok=True)
        return self.path / "state" / name

    def lock(self) -> FileLock:
        """Held while the list of sites or of runs is read and acted on."""
        return FileLock(self.state("change.lock"), mode=PRIVATE_FILE_MODE)

    def require(self, *names: str) -> None:
        """Refuse a missing or oversized file, before Flower, nginx or this process reads it."""
        if missing := [name for name in names if not (self.path / name).is_file()]:
            raise FedXError(f"{self.path} lacks {', '.join(missing)}. Copy the whole folder.")
        for name in names:
            check_file_size(self.path / name, _MAX_FILE_BYTES)

    def read_pem(self, name: str) -> bytes:
        self.require(name)
        return (self.path / name).read_bytes()

    def data(self, given: str | Path | None) -> Path:
        """Return this machine's tiles: those that the user names, or `data` in the folder."""
        path = as_path(given).absolute() if given else self.path / "data"
        if not path.exists():
            raise FedXError(
                f"{path} does not exist. Link this machine's tiles into the folder with "
                "`ln -sfT /path/to/tiles data`, or name them with `fedx deploy start --data`."
            )
        return path.resolve()  # a link's own name does not tell a table or an archive


def write_private(path: Path, content: bytes) -> None:
    """Write a file that appears whole or not at all, and that no other user can ever read."""
    write_atomically(path, content, PRIVATE_FILE_MODE)
