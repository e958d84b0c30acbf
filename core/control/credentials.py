"""The one key file of a cluster. Every node is both server and client with it, so holding it is membership."""

import hashlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import InputError

TLS_NAME = "stallscope"
"""The name in the certificate, which clients expect whatever address they dial."""

_MAX_BYTES = 16 << 10
_LAYOUT = re.compile(
    rb"checksum: (?P<checksum>[0-9a-f]{16})\s+"
    rb"-----BEGIN PRIVATE KEY-----(?P<key>[^-]+)-----END PRIVATE KEY-----\s+"
    rb"-----BEGIN CERTIFICATE-----(?P<certificate>[^-]+)-----END CERTIFICATE-----"
)


@dataclass(frozen=True)
class Credentials:
    private_key_pem: bytes = field(repr=False)
    certificate_pem: bytes

    @property
    def heartbeat_key(self) -> bytes:
        return _digest(self.private_key_pem, b"heartbeat")

    @property
    def local_pass(self) -> str:
        """Shows the agent of this node that a caller has the key. It is of no use on the network."""
        return _digest(self.private_key_pem, b"local pass").hex()

    @property
    def checksum(self) -> str:
        """Safe to show: it tells whether two nodes have the same file, and whether a copy is whole."""
        return _digest(self.private_key_pem + self.certificate_pem, b"checksum").hex()[:16]


def load_credentials(path: Path) -> Credentials:
    try:
        with path.open("rb") as file:
            found = _LAYOUT.search(file.read(_MAX_BYTES))
    except OSError as error:
        raise InputError(f"cannot read the key file {path}: {error.strerror}") from error
    if not found:
        raise InputError(f"{path} is not a whole key file in plain ASCII: copy the one that `stallscope init` made")
    credentials = Credentials(_pem(b"PRIVATE KEY", found["key"]), _pem(b"CERTIFICATE", found["certificate"]))
    if credentials.checksum != found["checksum"].decode():
        raise InputError(f"the key file {path} is damaged: copy it again from another node")
    return credentials


def create_key_file(path: Path) -> Credentials:
    """Only its owner may read it. An existing file is never replaced, since the other nodes depend on it."""
    credentials = _generate()
    heading = f"# A stallscope cluster's key. Keep it secret.\nchecksum: {credentials.checksum}\n"
    try:
        if not path.parent.exists():
            path.parent.mkdir(parents=True)
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            with open(fd, "wb") as file:
                file.write(heading.encode() + credentials.private_key_pem + credentials.certificate_pem)
        except OSError:
            path.unlink()
            raise
    except FileExistsError:
        raise InputError(f"{path} exists already; to make a new key for every node, remove it first") from None
    except OSError as error:
        raise InputError(f"cannot write the key file {path}: {error.strerror}") from error
    return credentials


def _generate() -> Credentials:
    # Imported here, so that the agent does not carry them.
    from datetime import UTC, datetime

    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, TLS_NAME)])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        # Valid at any date: a node without a battery starts in 1970, and must still be let in.
        .not_valid_before(datetime(1960, 1, 1, tzinfo=UTC))
        .not_valid_after(datetime(9999, 12, 31, tzinfo=UTC))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(TLS_NAME)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private_key_pem = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return Credentials(private_key_pem, certificate.public_bytes(pem))


def _pem(label: bytes, body: bytes) -> bytes:
    """Laid out anew: copying through a terminal or an editor changes white space, and TLS is particular about it."""
    lines = re.findall(rb".{1,64}", b"".join(body.split()))
    return b"\n".join([b"-----BEGIN %s-----" % label, *lines, b"-----END %s-----\n" % label])


def _digest(pem: bytes, purpose: bytes) -> bytes:
    return hashlib.blake2b(b"".join(pem.split()), digest_size=32, person=purpose).digest()
