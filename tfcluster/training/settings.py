"""Checks the choices that `share` and the Keras callback have in common."""


def check_mode(mode: str, staleness: int | None) -> None:
    if mode not in ("sync", "async"):
        raise ValueError(f'mode must be "sync" or "async", not {mode!r}.')
    if staleness is not None:
        if mode == "sync":
            raise ValueError('staleness needs mode="async": in sync mode nobody gets ahead.')
        check_count("staleness", staleness, least=0)


def check_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be a whole number from {least}, not {value!r}.")
