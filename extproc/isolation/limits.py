"""What one body may cost."""

from extproc.isolation.refusal import Refusal

MAX_BODY_BYTES = 32 * 2**20


def check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise Refusal(413, "too_large", "The body is over 32 MiB, as sent or with its salt added. Send less.")
