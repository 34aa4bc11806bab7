"""The bakeoff command."""

import math
import os
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from samebits._cli.command import ReportCommand, get_report_paths
from samebits._cli.options import LOCATION, PATH, add_toolchain_options, location_option
from samebits._pinned.common.errors import SamebitsError

if TYPE_CHECKING:
    from samebits._verify.core.checks import Report
    from samebits._verify.evaluation.bakeoff.run import BakeoffRun

_API_KEY_VARIABLE = "SAMEBITS_API_KEY"


def _parse_list(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> list[str] | None:
    return [part.strip() for value in values for part in value.split(",") if part.strip()] if values else None


def _parse_latencies(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> list[float] | None:
    if (parts := _parse_list(context, option, values)) is None:
        return None
    if len(parts) != 3 or not all(re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?", part) for part in parts):
        raise click.BadParameter("expected three numbers of milliseconds, such as 120,300,90")
    return list(map(float, parts))


_integer_option = partial(click.option, type=int, metavar="N")
_list_option = partial(click.option, multiple=True, callback=_parse_list)


@click.command(cls=ReportCommand)
@click.argument("target", metavar="URL|GGUF", type=LOCATION)
@click.option("--out", "-o", type=PATH, required=True, metavar="FILE", help="The record to write.")
@click.option("--replace", is_flag=True, help="Overwrite the record of an earlier run.")
@click.option("--model", metavar="NAME", help="The model to test, if the server has several.")
@click.option("--api-key-env", metavar="NAME", help=f"The variable with the API key. Default: {_API_KEY_VARIABLE}.")
@_list_option(
    "--suites",
    metavar="NAME,...",
    help="Built-in suites: chat, context, tool, session, intelligence. Default: all, or none with --suite-file.",
)
@location_option("--suite-file", "files", multiple=True, metavar="FILE", help="A custom suite, as TOML or JSON.")
@_list_option("--context-targets", metavar="N,...", help="Prompt lengths in tokens. Default: doubling up to the limit.")
@_integer_option("--max-model-len", help="The context limit, if the server does not report it.")
@_integer_option("--repetitions", help="Attempts per question. Default: 3.")
@click.option("--minimum-pass-rate", type=float, metavar="RATE", help="The fraction that must pass. Default: 1.")
@_integer_option("--visible-answer-tokens", help="The token budget of an answer. Default: 256.")
@_integer_option("--reasoning-headroom-tokens", help="Extra tokens for reasoning. Default: 1024; 0 without thinking.")
@click.option("--thinking", metavar="MODE", help="The chat template's thinking mode: default, enabled or disabled.")
@click.option("--reasoning-effort", metavar="LEVEL", type=str.lower, help="The effort to request, such as low or high.")
@click.option(
    "--whole-words/--no-whole-words", default=True, help="Match whole words, so 42 is not in 142. Default: on."
)
@click.option("--temperature", type=float, metavar="T", help="The sampling temperature. Default: 0.")
@_integer_option("--seed", help="The seed for sampling and for the facts to recall. Default: 0.")
@_list_option("--voice-ms", callback=_parse_latencies, metavar="STT,LLM,TTS", help="Voice latencies to record, in ms.")
@click.option("--label", metavar="TEXT", help="A name for this configuration, recorded as config_id.")
@click.option(
    "--timeout", type=click.FloatRange(0.001, 1e6), default=900, metavar="SECONDS", help="Per request. Default: 900."
)
@add_toolchain_options
def bakeoff(target: str, out: Path, replace: bool, files: tuple[str, ...], label: str | None, **options: Any) -> Report:
    """Test a served model's chat, context, tool use and reasoning.

    URL is an OpenAI-compatible endpoint. A GGUF is served for the run by the pinned llama-server. The exit code is
    1 if the model fails a check.

    \b
    Examples:
      samebits bakeoff http://127.0.0.1:8080/v1 -o run.json
      samebits bakeoff model.gguf --suites chat,tool -o run.json
    """
    from samebits._pinned.common.validation import convert_validation_errors
    from samebits._verify.evaluation.bakeoff.output import write_record_on_exit
    from samebits._verify.evaluation.bakeoff.record_builder import build_record
    from samebits._verify.evaluation.bakeoff.report import build_bakeoff_report
    from samebits._verify.evaluation.bakeoff.run import BakeoffRun
    from samebits._verify.evaluation.bakeoff.settings import BakeoffSettings
    from samebits._verify.evaluation.bakeoff.suites import read_suites
    from samebits._verify.storage.locations import open_file

    if options["suites"] is None and files:
        options["suites"] = ["context"] if options["context_targets"] else []
    with convert_validation_errors("the options"):
        if "voice" in (options["suites"] or ()):
            options["suites"] = [name for name in options["suites"] if name != "voice"]
            if not options["voice_ms"]:
                raise ValueError("voice latencies are not measured; supply them with --voice-ms")
        if math.isnan(options["timeout"]) or not f"{label}{options['model']}".isprintable():
            raise ValueError("--timeout must be a number, and --label and --model must be printable")
        settings = BakeoffSettings(
            **{key: options[key] for key in BakeoffSettings.model_fields if options[key] is not None}
        )
        if not settings.suites and not files:
            raise ValueError("--suites selects no suite with questions")
        if out.resolve() in [path.resolve() for path in get_report_paths().values()]:
            raise ValueError("--out and the report file must be different files")
    suites = read_suites(map(open_file, files))
    run = BakeoffRun(settings, suites, identity={"config_id": label}, voice=options["voice_ms"])
    with write_record_on_exit(run, out, replace=replace):
        (_run_on_endpoint if re.match(r"(?i)\s*https?://", target) else _run_on_gguf)(run, target, options)
    return build_bakeoff_report(build_record(run))


def _run_on_endpoint(run: BakeoffRun, url: str, options: dict[str, Any]) -> None:
    import secrets

    from samebits._verify.evaluation.bakeoff.runner import run_bakeoff
    from samebits._verify.inference.client import OpenAIClient

    api_key = os.environ.get(options["api_key_env"] or _API_KEY_VARIABLE)
    if options["api_key_env"] and not api_key:
        # The message omits the name, which may be the key itself, passed by mistake.
        raise SamebitsError("the environment variable that --api-key-env names is not set")
    run.nonce = secrets.token_hex(8)
    with OpenAIClient(url, api_key, options["timeout"]) as endpoint:
        run_bakeoff(run, endpoint, options["model"])


def _run_on_gguf(run: BakeoffRun, model: str, options: dict[str, Any]) -> None:
    from samebits._pinned.runtime.process import count_usable_cores
    from samebits._pinned.toolchain.provider import Toolchain, require_reader_sandbox
    from samebits._verify.evaluation.bakeoff.local import run_on_file
    from samebits._verify.formats.split import open_model
    from samebits._verify.inference.server import TOOL_REQUIREMENTS

    if not Path(model).exists() and re.match(r"[\w.-]+:\d+(/|$)", model):
        raise SamebitsError(f"{model}: no such file; a URL must start with http:// or https://")
    # Report a wrong path or a missing sandbox before llama-server is built, which takes minutes.
    with open_model(model):
        require_reader_sandbox()
        toolchain = Toolchain.select(options["llama_cpp"], backend=options["backend"])
    run.served = {"llama_cpp_tree": toolchain.pin.tree, "platform": toolchain.describe_platform(TOOL_REQUIREMENTS)}
    threads = options["jobs"] or count_usable_cores()
    run_on_file(run, model, toolchain.provide(TOOL_REQUIREMENTS), threads, options["timeout"])
