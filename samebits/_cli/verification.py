"""The commands that inspect files: verify, audit, diff, derives, score, manifest and reorder."""

import gc
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import samebits
from samebits._cli.command import Command, ReportCommand, is_report_requested, print_result
from samebits._cli.options import LOCATION, PATH, add_toolchain_options, jobs_option, llama_cpp_option, location_option
from samebits._verify.core.text import format_count

if TYPE_CHECKING:
    from samebits._verify.core.checks import Report

_sample_option = partial(click.option, "--sample", type=click.IntRange(1), metavar="N")
_seed_option = click.option("--seed", type=click.IntRange(0), metavar="N", help="Seed for --sample. Default: random.")
_token_count_option = partial(click.option, default=512, metavar="N")


@click.command(cls=ReportCommand)
@click.argument("manifest", type=LOCATION)
@location_option("--files", help="A directory, one file or hf://OWNER/REPO[@REV]. Default: the manifest's directory.")
@click.option(
    "--digest",
    type=click.Choice(["sha256", "blake3"], case_sensitive=False),
    default="sha256",
    help="Default: sha256. With blake3, local files are checked by that digest only, on all cores.",
)
@click.option("--download", is_flag=True, help="Stream and hash every Hub file in full. Nothing is kept on disk.")
@click.option("--deep", is_flag=True, help="Also derive each quant from its source, and re-measure each gate.")
@_sample_option(help="Derive N random rows of each quant; re-measure no gate.")
@_seed_option
@click.option("--key", type=PATH, metavar="PEM", help="Require an attestation that this public key verifies.")
@click.option("--attestation", type=LOCATION, metavar="FILE", help="The attestation. Default: beside the release.")
@add_toolchain_options
def verify(**options: Any) -> Report:
    """Verify files and gates against a manifest.

    MANIFEST is a manifest, a SHA256SUMS file or a directory that contains one: a path or
    hf://OWNER/REPO[@REV][/PATH].

    \b
    Examples:
      samebits verify out/smollm2
      samebits verify hf://OWNER/REPO --sample 1000
    """
    return samebits.verify(**options)


@click.command(cls=ReportCommand)
@click.argument("records", metavar="RECORD...", type=LOCATION, nargs=-1, required=True)
def audit(records: tuple[str, ...]) -> Report:
    """Check a record for internal consistency.

    RECORD is a samebits or Kvist manifest, a bakeoff record or a cluster training log: a path or an hf://
    address. The format is detected from the content. Several bakeoff records are also compared with each other.

    \b
    Example:
      samebits audit out/smollm2/manifest.json
    """
    try:
        return samebits.audit(*records)
    finally:
        # The objects of a long log would otherwise be scanned once more at exit.
        gc.freeze()


@click.command(cls=ReportCommand)
@click.argument("first", metavar="A", type=LOCATION)
@click.argument("second", metavar="B", type=LOCATION)
@click.option("--headers", is_flag=True, help="Compare headers only. For Hub files, this skips the download.")
def diff(**options: Any) -> Report:
    """Compare two models, and report the likely cause.

    A and B are GGUFs, safetensors files, directories or manifests: paths or hf://OWNER/REPO[@REV][/PATH].

    \b
    Example:
      samebits diff local.gguf hf://OWNER/REPO/model.gguf --headers
    """
    return samebits.diff(**options)


@click.command(cls=ReportCommand)
@click.argument("quant", type=LOCATION)
@click.option("--from", "source", type=LOCATION, required=True, metavar="SOURCE", help="The GGUF that was quantized.")
@click.option("--imatrix", type=LOCATION, metavar="FILE", help="The imatrix that was used, as GGUF or .dat.")
@_sample_option(help="Check only N random rows.")
@_seed_option
@jobs_option
@llama_cpp_option
def derives(**options: Any) -> Report:
    """Prove that a quant is the quantization of its source.

    Each file is a path or hf://OWNER/REPO[@REV]/FILE. For a split model, pass any one shard.

    \b
    Example:
      samebits derives model-Q4_K_M.gguf --from model-BF16.gguf
    """
    return samebits.derives(**options)


@click.command(cls=ReportCommand)
@click.argument("models", metavar="MODEL...", type=PATH, nargs=-1, required=True)
@click.option("--reference", type=PATH, required=True, metavar="REF", help="The GGUF to compare with.")
@click.option("--text", type=PATH, required=True, metavar="FILE", help="Held-out text, in UTF-8.")
@_token_count_option("--positions", type=click.IntRange(1, 1_000_000), help="Tokens to score. Default: 512.")
@_token_count_option("--context", type=click.IntRange(2, 1 << 20), help="The context length. Default: 512.")
@add_toolchain_options
def score(models: tuple[Path, ...], reference: Path, text: Path, jobs: int | None, **options: Any) -> Report | None:
    """Measure KL divergence and top-1 agreement with a reference.

    No threshold is applied, so the exit code is 0 for any score.

    \b
    Example:
      samebits score Q4_K_M.gguf --reference BF16.gguf --text held-out.txt
    """
    from samebits._pinned.runtime.process import count_usable_cores
    from samebits._pinned.toolchain.provider import Toolchain
    from samebits._verify.core.codes.verification import VerifyCode
    from samebits._verify.gates.scoring import score_models
    from samebits._verify.reports.tables import build_gate_tables
    from samebits._verify.storage.locations import get_local_path

    toolchain = Toolchain.select(options.pop("llama_cpp"), backend=options.pop("backend"))
    *model_paths, reference, text = map(get_local_path, (*models, reference, text))
    report = score_models(model_paths, reference, text, toolchain, threads=jobs or count_usable_cores(), **options)
    if is_report_requested():
        return report
    sandbox = next(check.actual for check in report.checks if check.code is VerifyCode.SANDBOX)
    print_result(f"measured with {report.title}; sandbox: {sandbox}", *build_gate_tables(report.gates))
    return None


@click.command(cls=Command)
@click.argument("directory", metavar="DIR", type=PATH)
@click.option("--output", "-o", type=PATH, required=True, metavar="FILE", help="The manifest to write.")
def manifest(directory: Path, output: Path) -> None:
    """Record the files of a directory in a manifest.

    DIR may be hf://OWNER/REPO[@REV]. An existing FILE is replaced only if it is an earlier manifest of DIR.

    \b
    Example:
      samebits manifest models -o models/manifest.json
    """
    from samebits._verify.release.recorder import write_record

    file_count = len(write_record(directory, output).files)
    print_result(f"Recorded {format_count(file_count, 'file')} in {output}.", wrote=str(output))


@click.command(cls=ReportCommand)
@click.argument("source", metavar="IN", type=PATH)
@click.argument("target", metavar="OUT", type=PATH)
@click.option("--order-from", type=PATH, metavar="GGUF", help="Within each block, use this file's tensor order.")
def reorder(source: Path, target: Path, order_from: Path | None) -> Report:
    """Rewrite a GGUF with its tensors in block order.

    The result is checked to differ from IN only in order. OUT may be IN; another model is never overwritten.

    \b
    Example:
      samebits reorder model.gguf ordered.gguf
    """
    from samebits._reproduce.gguf.reorder import reorder_gguf
    from samebits._verify.storage.locations import get_local_path

    return reorder_gguf(get_local_path(source), target, order_from and get_local_path(order_from))
