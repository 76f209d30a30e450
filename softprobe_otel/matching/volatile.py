"""What never counts in an HTTP request, because it differs between runs and cannot change the answer.

docs/matching.md prints the same list.
"""

HEADERS = frozenset(
    """
    accept-encoding connection content-length date expect keep-alive te transfer-encoding user-agent
    proxy-authorization proxy-connection sec-websocket-key
    b3 baggage sentry-trace traceparent tracestate uber-trace-id x-amzn-trace-id x-cloud-trace-context
    idempotency-key request-id x-client-request-id x-correlation-id x-idempotency-key x-request-id
    x-amz-content-sha256 x-amz-date x-amz-user-agent x-goog-api-client x-ms-client-request-id x-ms-date
    """.split()  # noqa: SIM905
)
HEADER_PREFIXES = ("amz-sdk-", "x-b3-", "x-datadog-", "x-stainless-")
QUERY = frozenset({"X-Amz-Date", "X-Amz-Signature", "X-Goog-Date", "X-Goog-Signature"})
QUERY_WITH_AWS_KEY = QUERY | {"Expires", "Signature"}  # S3's older presigned URLs, which boto3 still makes by default
DATED_CREDENTIALS = ("X-Amz-Credential", "X-Goog-Credential")  # KEY/DATE/REGION/..., of which only the key counts
MODEL_BODY_FIELDS = ("prompt_cache_key",)
