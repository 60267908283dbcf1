"""Formatting that the terminal summaries share."""


def format_name_list(names: list[str], max_count: int) -> str:
    """Return the first `max_count` of `names`, separated by commas, and the number of the others."""
    text = ", ".join(names[:max_count])
    if len(names) > max_count:
        text += f" and {len(names) - max_count:,} more"
    return text
