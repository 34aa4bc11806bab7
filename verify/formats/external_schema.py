"""Base model and field types for third-party records: unknown fields are kept, and numbers may be strings."""

from decimal import Decimal
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

MAX_MAGNITUDE = 1 << 62
# Slightly more than half a unit, because decimal fractions are inexact in binary.
_HALF_UNIT = 0.500001


class ExternalModel(BaseModel):
    """The base of every schema for a record that another tool wrote."""

    model_config = ConfigDict(
        extra="allow", frozen=True, defer_build=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


def _reject_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, got {str(value).lower()}")
    return value


def _normalize_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


Integer = Annotated[int, Field(gt=-MAX_MAGNITUDE, lt=MAX_MAGNITUDE), BeforeValidator(_reject_bool)]
Real = Annotated[float, Field(gt=-MAX_MAGNITUDE, lt=MAX_MAGNITUDE), BeforeValidator(_reject_bool)]
LowercaseStr = Annotated[str, BeforeValidator(_normalize_case)]
type NullableList[T] = Annotated[list[T], BeforeValidator(lambda value: [] if value is None else value)]
type NullableDict[T] = Annotated[dict[str, T], BeforeValidator(lambda value: {} if value is None else value)]


def get_rounding_error(recorded: float | str, min_decimals: int = 0) -> float:
    """Return the maximum error of a value that was rounded to the decimals of `recorded`, or `min_decimals`."""
    decimals = -int(Decimal(str(recorded)).as_tuple().exponent)
    return _HALF_UNIT * 10.0 ** -max(decimals, min_decimals)
