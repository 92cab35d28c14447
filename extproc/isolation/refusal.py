"""The one way to say no."""

import json

# The status decides the `type` that each API's clients expect: (OpenAI, Anthropic).
_ERROR_TYPES = {
    400: ("invalid_request_error", "invalid_request_error"),
    401: ("authentication_error", "authentication_error"),
    403: ("permission_error", "permission_error"),
    404: ("not_found_error", "not_found_error"),
    413: ("invalid_request_error", "request_too_large"),
    415: ("invalid_request_error", "invalid_request_error"),
    426: ("invalid_request_error", "invalid_request_error"),
    429: ("rate_limit_error", "rate_limit_error"),
    500: ("server_error", "api_error"),
    503: ("server_error", "api_error"),
}


class Refusal(Exception):
    """The request must not reach vLLM.

    `reason` is a fixed word for logs and metrics. `message` goes to the client and the log, so it names the cause and
    the remedy and quotes nothing from the request. `retry_after` is the seconds that a 429 asks the client to wait.
    """

    def __init__(self, status: int, reason: str, message: str, retry_after: int = 1) -> None:
        super().__init__(status, reason, message)
        self.status = status
        self.reason = reason
        self.message = message
        self.retry_after = retry_after

    def as_json(self, for_anthropic: bool) -> bytes:
        openai, anthropic = _ERROR_TYPES[self.status]
        if for_anthropic:
            return json.dumps({"type": "error", "error": {"type": anthropic, "message": self.message}}).encode()
        error = {"message": self.message, "type": openai, "param": None, "code": self.reason}
        return json.dumps({"error": error}).encode()
