"""The server's certificate and the sites' keys."""

from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)
from cryptography.x509.oid import ExtendedKeyUsageOID

from fedx_flower.deploy.address import LOOPBACK, as_ip

_COMMON_NAME = "fedx server"
_LIFE = timedelta(days=3650)
_CLOCK_SLACK = timedelta(days=1)


def certificates(host: str) -> tuple[bytes, bytes, bytes]:
    """Return an authority's certificate, and the server's certificate and key.

    The authority's key is dropped, so it can vouch for nothing else.
    """
    root_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))

    def issue(
        name: str, holder: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType
    ) -> bytes:
        now, public = datetime.now(UTC), holder.public_key()
        draft = x509.CertificateBuilder(
            _named("fedx authority"),
            _named(name),
            public,
            x509.random_serial_number(),
            now - _CLOCK_SLACK,
            now + _LIFE,
        )
        for extension in (
            x509.BasicConstraints(ca=holder is root_key, path_length=None),
            x509.SubjectKeyIdentifier.from_public_key(public),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(root_key.public_key()),
            *extensions,
        ):
            critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
            draft = draft.add_extension(extension, critical)
        return draft.sign(root_key, SHA256()).public_bytes(Encoding.PEM)

    # The server's own programs dial it on loopback.
    hosts = dict.fromkeys([host, LOOPBACK])
    names = [x509.IPAddress(ip) if (ip := as_ip(name)) else x509.DNSName(name) for name in hosts]
    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, False, False, False)
    serves = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    return (
        issue("fedx authority", root_key, signs_certificates),
        issue(_COMMON_NAME, key, x509.SubjectAlternativeName(names), serves),
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
    )


def get_certificate_name(certificate_pem: bytes) -> str:
    """Return the name by which nginx can verify a certificate from `certificates`.

    nginx ignores IP addresses. It matches a DNS name or, if there is none, the common name.
    """
    extensions = x509.load_pem_x509_certificate(certificate_pem).extensions
    alternative_names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    return next(iter(alternative_names.get_values_for_type(x509.DNSName)), _COMMON_NAME)


def node_key() -> tuple[bytes, str]:
    """Return a private key as a SuperNode reads it, and its public key as a SuperLink stores it."""
    key = ec.generate_private_key(ec.SECP384R1())
    return (
        key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()),
        key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode(),
    )


def _named(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
