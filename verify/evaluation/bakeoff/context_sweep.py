"""The context-length sweep: its targets, the size of each prompt, and the needles inserted in it."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from samebits._pinned.common.digests import compute_json_sha256
from samebits._verify.evaluation.bakeoff.settings import MIN_CONTEXT_TOKENS, BakeoffSettings
from samebits._verify.evaluation.bakeoff.suites import Message, Question
from samebits._verify.records import bakeoff
from samebits._verify.records.bakeoff import CONTEXT_MARGIN, ChatResponse

DEFAULT_CONTEXT_LIMIT = 8192
"""The context length to test if neither the settings nor the server specify one."""
_FIRST_TARGET = 512
_WORDS = ("walnut", "violet", "copper", "falcon", "ginger", "marble", "cactus", "velvet", "saffron", "otter")
_FILLER = (
    ("The miller", "A neighbour", "The old ferryman", "Our teacher", "The baker", "A tired traveller"),
    ("mended", "painted", "looked at", "walked past", "asked about", "swept around", "thought of"),
    ("the fence", "a wooden cart", "the stone bridge", "an empty barn", "the long table", "a small boat"),
    ("before noon.", "in the rain.", "after supper.", "once again.", "on market day.", "without a word."),
)
_SAMPLE_CHARACTERS = 128


def _generate_filler(characters: int, seed: str) -> str:
    rng = random.Random(seed)
    sentences = zip(*(rng.choices(part, k=characters // 30 + 1) for part in _FILLER), strict=True)
    return " ".join(map(" ".join, sentences))[:characters]


def _build_question(name: str, prompt: str, needles: list[str]) -> Question:
    return Question(id=name, messages=[Message(role="user", content=prompt)], contains=needles)


def build_calibration_questions() -> list[Question]:
    """Return a question without filler and one with. Their difference in tokens excludes the chat template."""
    fillers = ("", _generate_filler(_SAMPLE_CHARACTERS, "sample"))
    return [_build_question("sample", f"Say yes.\n{filler}", ["yes"]) for filler in fillers]


@dataclass(frozen=True)
class ContextProbe:
    """One request of the sweep, with a prompt of about `clamped` tokens."""

    target: int
    clamped: int
    chars_per_token: float
    """The ratio as the format defines it: initially 3, and never below 1."""
    effective_chars_per_token: float
    """The ratio that sizes the prompt. It is lower than `chars_per_token` for a byte-level vocabulary."""
    salt: str

    @property
    def character_count(self) -> int:
        return round(self.clamped * self.effective_chars_per_token)

    @cached_property
    def _digest(self) -> str:
        return compute_json_sha256([self.salt, self.target])

    @property
    def needles(self) -> list[str]:
        numbers = (int(self._digest[start : start + 8], 16) for start in (16, 24))
        return [f"{_WORDS[number % len(_WORDS)]}-{100 + number // 100 % 900}" for number in numbers]

    def build_question(self, prompt: str = "") -> Question:
        """Return the question for this probe. `prompt` may be empty for grading."""
        return _build_question(str(self.target), prompt, self.needles)

    def build_prompt(self) -> str:
        """Return a prompt with a unique prefix, so that no prompt cache applies.

        A server that truncates the start loses the first needle, one that truncates the middle loses the
        second, and one that truncates the end loses the question.
        """
        prefix = f"{self._digest[:12]} is the number of these notes.\nThe first password is {self.needles[0]}.\n"
        middle = f"\nThe second password is {self.needles[1]}.\n"
        suffix = "\n\nWhat are the first password and the second password? Answer in one short sentence."
        filler_length = max(0, self.character_count - len(prefix + middle + suffix))
        filler = _generate_filler(filler_length, self._digest)
        midpoint = filler.rfind(". ", 0, filler_length // 2) + 1
        return prefix + filler[:midpoint] + middle + filler[midpoint:] + suffix


@dataclass(frozen=True)
class ContextLengthSweep:
    """A needle-in-a-haystack test at increasing prompt sizes, for a context of `limit` tokens if that is known."""

    settings: BakeoffSettings
    limit: int | None
    salt: str
    sample_tokens: int | None

    @property
    def max_completion_tokens(self) -> int:
        """The token budget of the answer: at most a quarter of `limit`."""
        budget = self.settings.max_completion_tokens
        return min(budget, self.limit // 4) if self.limit else budget

    @property
    def max_prompt_tokens(self) -> int | None:
        """The largest prompt size. If the format's margin does not fit a small `limit`, it is half of `limit`."""
        if self.limit is None:
            return None
        has_margin = self.limit >= 2 * CONTEXT_MARGIN
        return self.limit - CONTEXT_MARGIN - self.max_completion_tokens if has_margin else self.limit // 2

    @cached_property
    def targets(self) -> list[int]:
        """The prompt sizes to test, in ascending order.

        A target between `max_prompt_tokens` and `limit` is clamped, so the record claims no size that was not
        sent.
        """
        if "context" not in self.settings.suites:
            return []
        largest = self.max_prompt_tokens or DEFAULT_CONTEXT_LIMIT
        if not (requested := self.settings.context_targets):
            doubled = (_FIRST_TARGET << shift for shift in range(largest.bit_length()))
            return [*(target for target in doubled if 4 * target <= 3 * largest), largest]
        targets = {target if self.is_over_limit(target) else self._clamp_target(target) for target in requested}
        # The first prompt is sized by an estimate, so it must be short.
        return sorted(targets | ({_FIRST_TARGET} if min(targets) > 2 * _FIRST_TARGET <= largest else set()))

    def _clamp_target(self, target: int) -> int:
        return min(target, self.max_prompt_tokens or target)

    def is_over_limit(self, target: int) -> bool:
        """Return whether `target` exceeds the context limit, in which case it fails without a request."""
        return self.limit is not None and target > max(self.limit, MIN_CONTEXT_TOKENS)

    def plan_probes(self, responses: Sequence[ChatResponse]) -> list[ContextProbe]:
        """Return a probe for each target, sized by the token counts in the preceding `responses`."""
        probes, ratio = [], bakeoff.INITIAL_CHARS_PER_TOKEN
        effective_ratio = min(ratio, _SAMPLE_CHARACTERS / (self.sample_tokens or 1))
        min_ratio, max_ratio = bakeoff.CHARS_PER_TOKEN_RANGE
        for index, target in enumerate(self.targets):
            probes.append(probe := ContextProbe(target, self._clamp_target(target), ratio, effective_ratio, self.salt))
            token_count = responses[index].prompt_tokens if index < len(responses) else None
            if token_count and (measured_ratio := probe.character_count / token_count) <= max_ratio:
                effective_ratio = round(measured_ratio, 3)
                ratio = effective_ratio if measured_ratio >= min_ratio else ratio
        return probes
