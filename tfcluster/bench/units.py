"""Values as people read them. Results themselves are always in base units."""

from collections.abc import Mapping

_PREFIXES = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "K"), (1.0, ""))
_SELF_EVIDENT = ("size", "op", "where", "contender", "metric")
_FRACTIONS = ((1.0, ""), (1e-3, "m"), (1e-6, "µ"))


def readable(value: float, unit: str) -> str:
    """Three significant digits, such as "1.25 GB/s"."""
    value = float(f"{value:.3g}")  # first, or 999.9 MB would come out as 1e+03 MB
    if unit == "%":
        return f"{value:g}%"
    if unit == "1/s":
        return f"{value:,.0f}/s" if value >= 1000 else f"{value:g}/s"
    scales = _FRACTIONS if unit == "s" else _PREFIXES
    factor, prefix = next((scale for scale in scales if value >= scale[0]), scales[-1])
    return f"{value / factor:g} {prefix}{unit}"


def parameter(key: str, value: int | str) -> str:
    """Sizes are exact, since they tell cases apart."""
    if key != "size" or isinstance(value, str):
        return str(value)
    for power, prefix in ((3, "G"), (2, "M"), (1, "K")):
        if value >= 1000**power and value * 10 % 1000**power == 0:
            return f"{value / 1000**power:g} {prefix}B"
        if value >= 1024**power and value % 1024**power == 0:
            return f"{value // 1024**power} {prefix}iB"
    return f"{value} B"


def describe(case: Mapping[str, int | str]) -> str:
    """Such as "workers 2, 128 MB, push"."""
    return ", ".join(
        parameter(key, value) if key in _SELF_EVIDENT else f"{key} {value}"
        for key, value in case.items()
    )
