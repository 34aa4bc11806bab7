"""The Markdown pages and their code blocks."""

from sybil import Sybil
from sybil.parsers.markdown import CodeBlockParser

from tests.support.cli import ROOT

PAGES = sorted(str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def list_examples(page, **evaluators):
    """Return the Sybil examples of `page`. Each keyword is a language, and the function that evaluates it."""
    parsers = [CodeBlockParser(language, evaluator) for language, evaluator in evaluators.items()]
    return list(Sybil(parsers).parse(ROOT / page))


def list_code_blocks(page, language):
    return [str(example.parsed) for example in list_examples(page, **{language: print})]
