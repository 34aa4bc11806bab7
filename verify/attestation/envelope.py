"""Signs and verifies DSSE envelopes with securesystemslib and PEM keys."""

import json
import os
import sys
from base64 import b64decode
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from samebits._pinned.common.digests import compute_bytes_sha256
from samebits._pinned.common.errors import SamebitsError, Unavailable
from samebits._verify.core.encoding import decode_text
from samebits._verify.core.limits import MIB
from samebits._verify.storage.local import read_limited_bytes

try:
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric.rsa import RSAPublicKey
    from cryptography.hazmat.primitives.asymmetric.types import PublicKeyTypes
    from securesystemslib.dsse import Envelope
    from securesystemslib.exceptions import UnverifiedSignatureError
    from securesystemslib.signer import CryptoSigner, Signature, SSlibKey  # type: ignore[attr-defined]
except ImportError:
    raise Unavailable(
        f'signatures require the `sign` extra; run: {sys.executable} -m pip install "securesystemslib[crypto]>=1.6"'
    ) from None

PAYLOAD_TYPE = "application/vnd.in-toto+json"
PASSWORD_VARIABLE = "SAMEBITS_KEY_PASSWORD"
_MIN_RSA_BITS = 2048
_MAX_SIGNATURES = 100


def load_signer(path: Path) -> CryptoSigner:
    """Load the PEM private key at `path`. An encrypted key's password is read from PASSWORD_VARIABLE."""
    pem = read_limited_bytes(path, MIB)
    password = os.fsencode(os.environ.get(PASSWORD_VARIABLE, "")) if b"ENCRYPTED" in pem else None
    try:
        private_key = serialization.load_pem_private_key(pem, password)
    except ValueError, TypeError, UnsupportedAlgorithm:
        if password is not None:
            raise SamebitsError(f"{path}: the key is encrypted, and {PASSWORD_VARIABLE} is unset or wrong") from None
        hint = f"generate one with `openssl genpkey -algorithm ed25519 -out {path.stem}-private.pem`"
        raise SamebitsError(f"{path}: not a private key in PEM format; {hint}") from None
    return CryptoSigner(private_key, _convert_public_key(path, private_key.public_key()))


def load_public_key(path: Path) -> SSlibKey:
    """Load the PEM public key at `path`."""
    try:
        return _convert_public_key(path, serialization.load_pem_public_key(read_limited_bytes(path, MIB)))
    except ValueError, UnsupportedAlgorithm:
        hint = "`openssl pkey -in PRIVATE -pubout` extracts it from a private key"
        raise SamebitsError(f"{path}: not a public key in PEM format; {hint}") from None


def _convert_public_key(path: Path, public_key: PublicKeyTypes) -> SSlibKey:
    """Convert a supported key. Its ID is the sha256 of its DER encoding, which openssl can also compute."""
    der = public_key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    with suppress(ValueError):
        if not isinstance(public_key, RSAPublicKey) or public_key.key_size >= _MIN_RSA_BITS:
            return SSlibKey.from_crypto(public_key, compute_bytes_sha256(der))
    raise SamebitsError(
        f"{path}: unsupported key; use Ed25519, ECDSA on P-256, P-384 or P-521, or RSA of {_MIN_RSA_BITS} bits or more"
    )


def sign_statement(statement: bytes, signer: CryptoSigner) -> bytes:
    """Return a signed envelope on one line, so that concatenated files form an in-toto bundle."""
    envelope = Envelope(statement, PAYLOAD_TYPE, {})
    envelope.sign(signer)
    return json.dumps(envelope.to_dict()).encode() + b"\n"


def iter_verified_statements(content: bytes, key: SSlibKey) -> Iterator[bytes]:
    """Yield the payloads that `key` signed. Raise ValueError if `content` is not a sequence of envelopes."""
    signature_count = 0
    for value in _iter_json_values(decode_text(content)):
        match value:
            case {"payload": str(payload), "payloadType": str(payload_type), "signatures": list(signatures)}:
                envelope = Envelope(_decode_base64(payload), payload_type, {})
            case _:
                raise ValueError("not a DSSE envelope")
        if (signature_count := signature_count + len(signatures)) > _MAX_SIGNATURES:
            raise ValueError(f"the signature count exceeds the limit of {_MAX_SIGNATURES}")
        if payload_type == PAYLOAD_TYPE and any(_is_valid_signature(entry, envelope, key) for entry in signatures):
            yield envelope.payload


def _is_valid_signature(signature: object, envelope: Envelope, key: SSlibKey) -> bool:
    """Verify `signature` with `key`. Its key ID is ignored: DSSE makes it optional, and other tools omit it."""
    match signature:
        case {"sig": str(encoded)}:
            with suppress(UnverifiedSignatureError):
                key.verify_signature(Signature(key.keyid, _decode_base64(encoded).hex()), envelope.pae())
                return True
    return False


def _decode_base64(text: str) -> bytes:
    """Decode standard or URL-safe base64. DSSE allows both."""
    return b64decode(text.replace("-", "+").replace("_", "/"), validate=True)


def _iter_json_values(text: str) -> Iterator[object]:
    """Yield concatenated JSON values: one per line, or pretty-printed."""
    for _ in range(_MAX_SIGNATURES):
        try:
            value, end = json.JSONDecoder().raw_decode(text := text.lstrip())
        except json.JSONDecodeError as error:
            raise ValueError(f"not a DSSE envelope: invalid JSON: {error.msg}") from None
        yield value
        if not (text := text[end:]).strip():
            return
    raise ValueError(f"the signature count exceeds the limit of {_MAX_SIGNATURES}")
