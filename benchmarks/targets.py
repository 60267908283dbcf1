"""The comparison of a measured value with its target."""


def check_target(label: str, value: float, at_least: float | None = None, at_most: float | None = None) -> bool:
    """Print `value` with its bound, and return whether it is within the bound."""
    is_met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
    target = f"at least {at_least:g}" if at_least is not None else f"at most {at_most:g}"
    print(f"{label}: {value:.3g} ({target}: {'met' if is_met else 'MISSED'})", flush=True)
    return is_met
