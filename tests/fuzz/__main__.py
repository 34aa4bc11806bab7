"""`python -m tests.fuzz [--seconds N] [FORMAT...]`. A failing input is saved in out/fuzz/."""

import argparse
import random
import subprocess
import sys
import tempfile
from pathlib import Path

_FORMATS = ("gguf", "safetensors")
_INTERESTING_BYTES = b"\x00\x01\x02\x08\x09\x1e\x7f\x80\xff0189"
_CRASH_DIRECTORY = Path("out/fuzz")


def main():
    parser = argparse.ArgumentParser(prog="nox -s fuzz --", description=__doc__)
    parser.add_argument("formats", nargs="*", metavar="FORMAT", help="gguf or safetensors; both by default")
    parser.add_argument("--seconds", type=int, default=60, help="for each format")
    parser.add_argument("--corpus", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.seconds < 1 or set(options.formats) - set(_FORMATS):
        parser.error(f"give --seconds of 1 or more, and formats among {', '.join(_FORMATS)}")
    if options.corpus:
        run_fuzzer(options.formats[0], options.seconds, options.corpus)
    # libFuzzer exits its process, so each format runs in a subprocess.
    for file_format in options.formats or _FORMATS:
        with tempfile.TemporaryDirectory() as corpus:
            arguments = [file_format, f"--seconds={options.seconds}", f"--corpus={corpus}"]
            if subprocess.run([sys.executable, "-m", "tests.fuzz", *arguments]).returncode:
                sys.exit(f"Once it is fixed, move the input from {_CRASH_DIRECTORY}/ to tests/fuzz/found/.")


def run_fuzzer(file_format, seconds, corpus):
    import atheris

    # Import before the first input's timeout starts, and without instrumentation.
    import gguf  # noqa: F401

    with atheris.instrument_imports(include=["verify"]):
        from tests.fuzz.targets import VALID_FILES, check_invariants

    (corpus / "sound").write_bytes(VALID_FILES[file_format])
    _CRASH_DIRECTORY.mkdir(parents=True, exist_ok=True)
    limits = [f"-max_total_time={seconds}", "-timeout=10", "-rss_limit_mb=1024", "-max_len=4096"]
    output = [f"-artifact_prefix={_CRASH_DIRECTORY}/{file_format}-", "-verbosity=0", "-print_final_stats=1"]

    def mutate_input(content, max_length, seed):
        """Mostly replace one byte. libFuzzer's own mutations shift later offsets, so they rarely get past the
        header.
        """
        rng = random.Random(seed)
        if not content or rng.random() < 0.4:
            return atheris.Mutate(content, max_length)
        mutated = bytearray(VALID_FILES[file_format] if rng.random() < 0.3 else content)
        mutated[rng.randrange(len(mutated))] = rng.choice([rng.randrange(256), *_INTERESTING_BYTES])
        return bytes(mutated[:max_length])

    arguments = [sys.argv[0], *limits, *output, str(corpus)]
    atheris.Setup(arguments, lambda content: check_invariants(file_format, content), custom_mutator=mutate_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
