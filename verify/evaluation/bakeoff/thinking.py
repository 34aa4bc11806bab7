"""Request more or less reasoning from a server, and detect with a probe whether the request took effect."""

import re
from collections.abc import Sequence
from typing import Any

from samebits._verify.evaluation.bakeoff.settings import BakeoffSettings
from samebits._verify.records.bakeoff import ChatResponse

VERIFIED, UNVERIFIED, IGNORED = "verified", "requested_unverified", "ignored"
_HIGH_EFFORTS = ("high", "xhigh", "max")
# A server without a reasoning parser leaves the reasoning in the answer.
_INLINE_REASONING = re.compile(r"\A\s*<think>(.*?)(?:</think>|\Z)|\A(.*?)</think>", re.DOTALL)


def build_control_fields(settings: BakeoffSettings) -> dict[str, Any]:
    """Return the request fields that control reasoning."""
    fields: dict[str, Any] = {}
    if settings.thinking != "default":
        fields["chat_template_kwargs"] = {"enable_thinking": settings.thinking == "enabled"}
    if settings.reasoning_effort:
        fields["reasoning_effort"] = settings.reasoning_effort
    return fields


def build_probe_controls(settings: BakeoffSettings) -> list[dict[str, Any]]:
    """Return the requested control fields and their opposite, or an empty list if there are none."""
    if not (requested := build_control_fields(settings)):
        return []
    opposite: dict[str, Any] = {}
    if settings.thinking == "disabled" or (settings.thinking == "enabled" and not settings.reasoning_effort):
        opposite["thinking"] = "enabled" if settings.thinking == "disabled" else "disabled"
    if settings.reasoning_effort:
        opposite["reasoning_effort"] = "low" if _requests_more_reasoning(settings) else "high"
    return [requested, build_control_fields(settings.model_copy(update=opposite))]


def build_thinking_section(settings: BakeoffSettings, responses: Sequence[ChatResponse]) -> dict[str, Any]:
    """Return the record's `thinking` section from the `responses` to the probe."""
    fields = build_control_fields(settings)
    mechanism = next(reversed(fields), None)
    status = _classify_control(settings, responses) if fields else "not_requested"
    return {
        "mode": settings.thinking,
        "reasoning_effort": settings.reasoning_effort,
        "chat_template_kwargs": fields.get("chat_template_kwargs"),
        "control_mechanism": mechanism,
        "control_requested": fields.get(mechanism or ""),
        "control_status": status,
        "unsupported": status == IGNORED,
        "probe": [
            {"request": requested} | response.to_json()
            for requested, response in zip(build_probe_controls(settings), responses, strict=False)
        ],
    }


def _requests_more_reasoning(settings: BakeoffSettings) -> bool:
    return not settings.is_thinking_disabled and settings.reasoning_effort in (None, *_HIGH_EFFORTS)


def _classify_control(settings: BakeoffSettings, responses: Sequence[ChatResponse]) -> str:
    requested, opposite = [*map(_measure_reasoning_length, responses), None, None][:2]
    if requested is None:
        return UNVERIFIED
    if (settings.is_thinking_disabled and requested) or (settings.thinking == "enabled" and not requested):
        return IGNORED
    if opposite is None or (not settings.reasoning_effort and min(requested, opposite)):
        return UNVERIFIED
    # Two responses to one request also differ slightly in length, so a clear difference is required.
    less, more = (opposite, requested) if _requests_more_reasoning(settings) else (requested, opposite)
    return VERIFIED if more > 1.25 * less else UNVERIFIED


def _measure_reasoning_length(response: ChatResponse) -> int | None:
    if response.error:
        return None
    inline = _INLINE_REASONING.match(response.content or "")
    inline_reasoning = (inline[1] or inline[2] or "") if inline else ""
    return response.reasoning_tokens or response.reasoning_chars or len(inline_reasoning.strip())
