"""Writing the folders, and changing the list of sites."""

import hashlib
import tempfile
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import tomli_w

from fedx_flower.deploy import keys
from fedx_flower.deploy.address import Address
from fedx_flower.deploy.folders import (
    AUTHORITY,
    CERTIFICATE,
    NODE_KEY,
    SERVER_KEY,
    Folder,
    Member,
    ServerManifest,
    SiteManifest,
    write_private,
)
from fedx_flower.deploy.plan import portable_settings
from fedx_flower.deploy.template import fill
from fedx_flower.errors import FedXError
from fedx_flower.files import make_private_directory
from fedx_flower.run_files import SETTINGS

_LONGEST_NAME = 60


def init(out: Path, address: Address, names: Sequence[str], preset: str) -> None:
    """Write `out/server`, and `out/sites/NAME` for each name."""
    manifest, settings = ServerManifest(address=address), portable_settings(preset)
    authority, certificate, key = keys.certificates(address.host)
    privilege = "CAP_NET_BIND_SERVICE" if address.port < 1024 else ""
    with _new_folder(out) as draft:
        for name in map(tidy_name, names):
            _enrol(manifest, name, authority, draft / "sites" / name)
        files = {
            AUTHORITY: authority,
            CERTIFICATE: certificate,
            SERVER_KEY: key,
            SETTINGS: tomli_w.dumps(settings).encode(),
            "compose.yaml": fill("server.compose.yaml", port=address.port, mark=_mark(authority)),
            "fedx-server.service": fill("fedx.service", role="server", capabilities=privilege),
        }
        _write(draft / "server", files).save(manifest)


def add(server: Folder, name: str, out: Path) -> None:
    """Write a new site's folder, and put the site on the server's list."""
    with server.lock():
        manifest = server.server()
        with _new_folder(out) as draft:
            _enrol(manifest, tidy_name(name), server.read_pem(AUTHORITY), draft)
        server.save(manifest)


def revoke(server: Folder, name: str) -> None:
    """Take a site off the server's list."""
    with server.lock():
        manifest = server.server()
        if (member := _find(manifest, tidy_name(name))) is None:
            known = ", ".join(site.name for site in manifest.sites) or "none"
            raise FedXError(f"No site is called {name}. The sites are: {known}.")
        manifest.sites.remove(member)
        server.save(manifest)


def tidy_name(typed: str) -> str:
    """Return a site's name, which must do as a folder's name too."""
    name = unicodedata.normalize("NFC", typed.strip())
    if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()) or name.startswith("."):
        raise FedXError(
            f"{typed!r} cannot be a site's name. Use 1 to {_LONGEST_NAME} printable characters, "
            "and no dot first."
        )
    if set(name) & set(",/\\"):
        raise FedXError(f"{typed!r}: a name has no comma or slash. Put spaces between sites.")
    return name


def _find(manifest: ServerManifest, name: str) -> Member | None:
    return next((site for site in manifest.sites if site.name.casefold() == name.casefold()), None)


def _enrol(manifest: ServerManifest, name: str, authority: bytes, path: Path) -> None:
    if _find(manifest, name):
        raise FedXError(f"There is already a site called {name}.")
    number, (private, public) = manifest.next_number, keys.node_key()
    files = {
        AUTHORITY: authority,
        NODE_KEY: private,
        "compose.yaml": fill("site.compose.yaml", number=number, mark=_mark(authority)),
        "fedx-site.service": fill("fedx.service", role="site", capabilities=""),
    }
    _write(path, files).save(SiteManifest(name=name, number=number, address=manifest.address))
    manifest.sites.append(Member(name=name, number=number, public_key=public))
    manifest.next_number += 1


def _mark(authority: bytes) -> str:
    """Tell deployments apart, or Compose would replace one's container with another's."""
    return hashlib.sha256(authority).hexdigest()[:6]


def _write(path: Path, files: dict[str, bytes]) -> Folder:
    for directory in path.parent, path:
        make_private_directory(directory)
    for name, content in (files | {".gitignore": b"*\n"}).items():
        write_private(path / name, content)
    return Folder(path)


@contextmanager
def _new_folder(path: Path) -> Iterator[Path]:
    """Yield a private draft, which becomes `path` if all goes well."""
    path = path.resolve()
    if path.exists():
        raise FedXError(f"{path} already exists, and keys are never overwritten. Use --out.")
    make_private_directory(path.parent)
    with tempfile.TemporaryDirectory(prefix=".fedx-", dir=path.parent) as draft:
        yield Path(draft)
        Path(draft).rename(path)
