"""Signed statements, cross-checked with openssl and the in-toto bindings."""

import json
import shutil
import subprocess
import sys
from base64 import b64decode, b64encode, urlsafe_b64encode

import pytest
from google.protobuf.json_format import Parse, ParseDict
from in_toto_attestation.predicates.provenance.v1.provenance_pb2 import Provenance
from in_toto_attestation.v1 import statement_pb2
from in_toto_attestation.v1.statement import Statement

from samebits._verify.core.codes.attestation import AttestationCode
from samebits._verify.core.codes.verification import VerifyCode
from tests.support.cli import run_samebits
from tests.support.forging import claim_other_platform
from tests.support.hub import serve_loopback_hub
from tests.support.models import compute_sha256, flip_bit
from tests.support.prerequisites import require_program
from tests.support.recipes import replace_in_file

RELEASE, REBUILD = "release.intoto.jsonl", "rebuild.intoto.jsonl"
PAYLOAD_TYPE = "application/vnd.in-toto+json"
KEY_TYPES = {
    "ed25519": (["ed25519"], []),
    "p256": (["EC", "-pkeyopt", "ec_paramgen_curve:P-256"], ["-digest", "sha256"]),
    "rsa": (["RSA"], ["-digest", "sha256", "-pkeyopt", "rsa_padding_mode:pss"]),
}


def run_openssl(*arguments, check=True):
    return subprocess.run([require_program("openssl"), *map(str, arguments)], capture_output=True, check=check)


def generate_key_pair(path, *algorithm):
    run_openssl("genpkey", "-algorithm", *(algorithm or ["ed25519"]), "-out", path)
    run_openssl("pkey", "-in", path, "-passin", "pass:words", "-pubout", "-out", path.with_suffix(".pub"))
    return path, path.with_suffix(".pub")


def encode_pae(payload, kind=PAYLOAD_TYPE):
    """Return DSSE's pre-authentication encoding, as its specification defines it."""
    return f"DSSEv1 {len(kind)} {kind} {len(payload)} ".encode() + payload


def read_payload(path):
    return b64decode(json.loads(path.read_text())["payload"])


def read_predicate(release):
    return json.loads(read_payload(release.output_directory / REBUILD))["predicate"]


def rebuild_and_sign(released, key, *options):
    return run_samebits("reproduce", released.recipe, "--out", released.output_directory, "--sign", key, *options)


def verify_with_key(location, public_key, *options):
    return run_samebits("verify", location, "--key", public_key, *options, "--json")


def get_provenance_note(outcome):
    return next(check["actual"] for check in outcome.get_checks("note") if check["code"] == AttestationCode.PROVENANCE)


@pytest.fixture
def keys(tmp_path):
    return generate_key_pair(tmp_path / "key.pem")


@pytest.fixture
def signed(released, keys):
    assert rebuild_and_sign(released, keys[0]).exit_code == 0
    return released


@pytest.mark.parametrize("kind", KEY_TYPES)
def test_openssl_accepts_signature_and_rejects_modified_statement(released, tmp_path, kind):
    private_key, public_key = generate_key_pair(tmp_path / "key.pem", *KEY_TYPES[kind][0])
    assert (
        rebuild_and_sign(released, private_key).exit_code
        == verify_with_key(released.output_directory, public_key).exit_code
        == 0
    )
    (signature,) = json.loads((released.output_directory / REBUILD).read_text())["signatures"]
    (tmp_path / "signature").write_bytes(b64decode(signature["sig"]))

    def is_accepted(payload):
        (tmp_path / "signed").write_bytes(encode_pae(payload))
        files = ["-inkey", public_key, "-in", tmp_path / "signed", "-sigfile", tmp_path / "signature"]
        return not run_openssl(
            "pkeyutl", "-verify", "-pubin", "-rawin", *files, *KEY_TYPES[kind][1], check=False
        ).returncode

    assert is_accepted(payload := read_payload(released.output_directory / REBUILD))
    assert not is_accepted(payload.replace(b"tiny", b"tinz"))


@pytest.mark.parametrize(
    ("kind", "predicate", "mismatches"),
    [
        (PAYLOAD_TYPE, b"provenance", []),
        ("text/plain", b"provenance", [AttestationCode.SIGNATURE]),
        (PAYLOAD_TYPE, b"other", [AttestationCode.STATEMENT_TYPE]),
    ],
)
def test_reads_envelope_signed_by_openssl(signed, tmp_path, kind, predicate, mismatches):
    payload = read_payload(signed.output_directory / REBUILD).replace(b"provenance", predicate)
    private_key, public_key = generate_key_pair(tmp_path / "foreign.pem")
    (tmp_path / "signed").write_bytes(encode_pae(payload, kind))
    signature = run_openssl("pkeyutl", "-sign", "-rawin", "-inkey", private_key, "-in", tmp_path / "signed").stdout
    envelope = {
        "payload": urlsafe_b64encode(payload).decode(),
        "payloadType": kind,
        "signatures": [{"sig": urlsafe_b64encode(signature).decode()}],
    }
    (bundle := tmp_path / "bundle").write_text(
        (signed.output_directory / REBUILD).read_text() + json.dumps(envelope, indent=2)
    )
    outcome = verify_with_key(signed.output_directory, public_key, "--attestation", bundle)
    assert (outcome.exit_code, [code for _, code in outcome.get_codes()]) == (len(mismatches), mismatches)


def test_release_statement_is_slsa_provenance_of_every_file(released, keys, tmp_path):
    assert (
        run_samebits(
            "release", released.recipe, "--replace", "--out", released.output_directory, "--sign", keys[0]
        ).exit_code
        == 0
    )
    statement = Parse(payload := read_payload(released.output_directory / RELEASE), statement_pb2.Statement())
    Statement.copy_from_pb(statement).validate()
    provenance = ParseDict(json.loads(payload)["predicate"], Provenance())
    files = {
        path.relative_to(released.output_directory).as_posix(): path
        for path in released.output_directory.rglob("[!.]*")
    }
    assert {resource.name: resource.digest["sha256"] for resource in statement.subject} == {
        name: compute_sha256(path)
        for name, path in files.items()
        if path.is_file() and name not in (RELEASE, "recipe.toml", "README.md")
    }
    dependencies = {resource.digest["sha256"] for resource in provenance.build_definition.resolved_dependencies}
    assert dependencies == {
        compute_sha256(released.recipe.with_name(name)) for name in ("recipe.toml", "source.gguf", "corpus.txt")
    }

    assert provenance.build_definition.external_parameters["command"] == "release"
    assert get_provenance_note(verify_with_key(released.manifest, keys[1], "--files", released.output_directory))
    assert verify_with_key(released.output_directory / "SHA256SUMS", keys[1]).exit_code == 0
    with serve_loopback_hub(tmp_path / "hf") as hub:
        assert verify_with_key(hub.publish("acme/tiny", released.output_directory), keys[1]).exit_code == 0


def test_release_can_be_signed_in_the_recipe_directory(released, keys):
    recipe_directory = released.recipe.parent
    assert (
        run_samebits("release", released.recipe, "--replace", "--out", recipe_directory, "--sign", keys[0]).exit_code
        == 0
    )
    assert (
        verify_with_key(recipe_directory, keys[1]).exit_code
        == verify_with_key(recipe_directory / "SHA256SUMS", keys[1]).exit_code
        == 0
    )


def test_rejects_wrong_key(signed, tmp_path):
    outcome = verify_with_key(signed.output_directory, generate_key_pair(tmp_path / "other.pem")[1])
    assert (outcome.exit_code, outcome.get_codes()) == (1, {("attestation", AttestationCode.SIGNATURE)})


def test_rejects_modified_statement(signed, keys):
    envelope = json.loads((path := signed.output_directory / REBUILD).read_text())
    envelope["payload"] = b64encode(read_payload(path).replace(b'"fresh":false', b'"fresh":true')).decode()
    path.write_text(json.dumps(envelope))
    assert verify_with_key(signed.output_directory, keys[1]).get_codes() == {("attestation", AttestationCode.SIGNATURE)}


@pytest.mark.parametrize(
    "content",
    ["", "<html>", "[" * 99_999, "{}", json.dumps({"payload": "", "payloadType": PAYLOAD_TYPE, "signatures": []})],
    ids=lambda content: content[:9],
)
def test_rejects_corrupt_envelope(signed, keys, content):
    (signed.output_directory / REBUILD).write_text(content)
    assert verify_with_key(signed.output_directory, keys[1]).get_codes() == {("attestation", AttestationCode.SIGNATURE)}


def test_missing_attestation_is_incomplete(released, keys):
    outcome = verify_with_key(released.output_directory, keys[1])
    assert (outcome.exit_code, outcome.get_codes("unchecked")) == (3, {("attestation", AttestationCode.SIGNATURE)})


@pytest.mark.parametrize(
    ("name", "code", "target"),
    [("manifest.json", AttestationCode.MANIFEST, None), ("recipe.toml", AttestationCode.FILE, "recipe.toml")],
)
def test_signature_covers_manifest_and_recipe(signed, keys, name, code, target):
    with (signed.output_directory / name).open("a") as file:
        file.write("\n")
    assert run_samebits("verify", signed.output_directory).exit_code == 0
    assert verify_with_key(signed.output_directory, keys[1]).get_targets() == {("attestation", code, target)}


def test_signature_covers_checksum_list(signed, keys):
    replace_in_file(
        signed.output_directory / "SHA256SUMS", compute_sha256(signed.output_directory / "tiny-Q8_0.gguf"), "0" * 64
    )
    assert verify_with_key(signed.output_directory, keys[1]).get_targets() == {
        ("attestation", AttestationCode.FILE, "SHA256SUMS"),
        ("SHA256SUMS", VerifyCode.CHECKSUM_ENTRY, "tiny-Q8_0.gguf"),
    }


@pytest.mark.parametrize(
    ("name", "exit_code"),
    [
        ("extra.gguf", 1),
        ("onnx/model.ONNX", 1),
        ("LICENSE.gguf", 1),
        (".git-Q4_K_M.gguf", 1),
        ("license.py", 3),
        ("chat_template.jinja", 3),
        ("LICENSE", 0),
        ("docs/plot.png", 0),
    ],
)
def test_unlisted_file_that_a_runtime_may_load_fails_a_signed_release(signed, keys, name, exit_code):
    (signed.output_directory / name).parent.mkdir(exist_ok=True)
    shutil.copy(signed.output_directory / "tiny-Q8_0.gguf", signed.output_directory / name)
    assert (
        verify_with_key(signed.output_directory, keys[1]).exit_code
        == verify_with_key(signed.output_directory / "SHA256SUMS", keys[1]).exit_code
        == exit_code
    )


def test_local_input_in_a_signed_release_must_have_its_pinned_digest(signed, keys):
    shutil.copy(signed.recipe.with_name("source.gguf"), signed.output_directory)
    assert verify_with_key(signed.output_directory, keys[1]).exit_code == 0
    flip_bit(signed.output_directory / "source.gguf", 500_000)
    assert verify_with_key(signed.output_directory, keys[1]).get_codes() == {("source.gguf", VerifyCode.UNLISTED_FILE)}


def test_detects_file_replaced_together_with_its_digest(signed, keys):
    before = compute_sha256(model := signed.output_directory / "tiny-Q8_0.gguf")
    flip_bit(model, 500_000)
    replace_in_file(signed.output_directory / "SHA256SUMS", before, compute_sha256(model))
    assert run_samebits("verify", signed.output_directory / "SHA256SUMS").exit_code == 0
    assert ("attestation", AttestationCode.FILE, "tiny-Q8_0.gguf") in verify_with_key(
        signed.output_directory / "SHA256SUMS", keys[1]
    ).get_targets()


def test_rebuild_provenance_lists_steps_not_rebuilt(signed, keys, tmp_path):
    assert read_predicate(signed)["buildDefinition"]["externalParameters"]["fresh"] is False
    published = shutil.copytree(signed.output_directory, tmp_path / "published")
    assert rebuild_and_sign(signed, keys[0], "--fresh", "--from", "mix", "--files", published).exit_code == 0
    subjects = {resource["name"] for resource in json.loads(read_payload(signed.output_directory / REBUILD))["subject"]}
    assert {name for name in subjects if name.endswith(".gguf")} == {"tiny-IQ4_NL-mix.gguf"}
    outcome = verify_with_key(signed.output_directory, keys[1])
    assert (outcome.exit_code, "bf16, q8_0, imatrix" in get_provenance_note(outcome)) == (0, True)
    assert get_provenance_note(outcome).endswith(f"{compute_sha256(signed.manifest)}: ok")


def test_substituted_platform_output_is_not_a_subject(released, keys):
    manifest = json.loads(released.manifest.read_text())
    before = compute_sha256(imatrix := released.recipe.parent / "evidence" / "imatrix.gguf")
    flip_bit(imatrix, manifest["files"]["evidence/imatrix.gguf"]["contents"]["data_offset"])
    claim_other_platform(manifest)
    released.manifest.write_text(json.dumps(manifest).replace(before, compute_sha256(imatrix)))
    rebuild_and_sign(released, keys[0])
    assert compute_sha256(released.output_directory / "evidence" / "imatrix.gguf") == compute_sha256(imatrix)
    assert compute_sha256(imatrix) not in str(json.loads(read_payload(released.output_directory / REBUILD))["subject"])
    assert read_predicate(released)["buildDefinition"]["externalParameters"]["stepsNotRebuilt"] == ["imatrix"]
    assert "imatrix" in get_provenance_note(verify_with_key(released.output_directory, keys[1]))


def test_provenance_records_mismatch_or_missing_comparison(released, keys):
    replace_in_file(released.recipe, "mean_kld <= 0.001", "mean_kld <= 0.002")
    assert rebuild_and_sign(released, keys[0]).exit_code == 1
    assert get_provenance_note(verify_with_key(released.output_directory, keys[1])).endswith(": mismatch")
    assert verify_with_key(released.manifest, keys[1], "--files", released.output_directory).exit_code == 1
    released.manifest.unlink()
    assert rebuild_and_sign(released, keys[0]).exit_code == 3
    assert read_predicate(released)["runDetails"]["byproducts"] == []
    assert get_provenance_note(verify_with_key(released.output_directory, keys[1]))


def test_attestation_is_deleted_only_when_stale(signed, keys):
    assert run_samebits("reproduce", signed.recipe, "--out", signed.output_directory).exit_code == 0
    assert verify_with_key(signed.output_directory, keys[1]).exit_code == 0
    replace_in_file(signed.recipe, "mean_kld <= 0.001", "mean_kld <= 0.002")
    assert run_samebits("reproduce", signed.recipe, "--out", signed.output_directory).exit_code == 1
    assert not (signed.output_directory / REBUILD).exists()


def test_foreign_attestation_is_not_overwritten(released, keys):
    (released.output_directory / REBUILD).write_text("foreign")
    assert (rebuild_and_sign(released, keys[0]).exit_code, (released.output_directory / REBUILD).read_text()) == (
        2,
        "foreign",
    )


def test_encrypted_key_takes_its_password_from_the_environment(released, tmp_path, monkeypatch):
    private_key, public_key = generate_key_pair(tmp_path / "key.pem", "ed25519", "-aes256", "-pass", "pass:words")
    assert "SAMEBITS_KEY_PASSWORD" in rebuild_and_sign(released, private_key).stderr
    monkeypatch.setenv("SAMEBITS_KEY_PASSWORD", "words")
    assert (
        rebuild_and_sign(released, private_key).exit_code
        == verify_with_key(released.output_directory, public_key).exit_code
        == 0
    )


def test_rejects_unsupported_key_before_building(released, keys, tmp_path):
    weak_key, _ = generate_key_pair(tmp_path / "weak.pem", "RSA", "-pkeyopt", "rsa_keygen_bits:1024")
    key_exchange_key, _ = generate_key_pair(tmp_path / "x.pem", "x25519")
    for key in (keys[1], weak_key, key_exchange_key):
        outcome = run_samebits("reproduce", released.recipe, "--out", tmp_path / "new", "--sign", key)
        assert (outcome.exit_code, str(key) in outcome.stderr, list((tmp_path / "new").iterdir())) == (2, True, [])
    assert str(keys[0]) in verify_with_key(released.output_directory, keys[0]).stderr


def test_missing_extra_prints_install_command(released, keys, monkeypatch):
    for name in ("samebits._verify.attestation.envelope", "samebits._verify.attestation.verification"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setitem(sys.modules, "securesystemslib.dsse", None)
    outcome = verify_with_key(released.output_directory, keys[1])
    assert (outcome.exit_code, 'pip install "securesystemslib' in outcome.stderr) == (3, True)
