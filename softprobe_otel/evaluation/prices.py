"""List prices, from the data that genai-prices ships. Nothing is fetched."""

from __future__ import annotations

from decimal import Decimal

from softprobe_otel.conversation.usage import Usage


def price_of(usage: Usage, provider: str, model: str, service_tier: str | None = None) -> Decimal | None:
    """Return the list price in dollars, or None if the model's price or the usage is unknown."""
    if provider == "local" or usage.input_tokens is None or usage.output_tokens is None:
        return None
    import genai_prices

    try:
        return genai_prices.calc_price(
            genai_prices.Usage(
                input_tokens=usage.input_tokens,
                output_tokens=usage.output_tokens,
                cache_read_tokens=usage.cache_read or 0,
                cache_write_tokens=usage.cache_creation or 0,
            ),
            model,
            provider_id=provider,
            price_context={"service_tier": service_tier} if service_tier else None,
        ).total_price or (None if usage.input_tokens else Decimal(0))  # a listed model may have no token prices
    except (LookupError, ValueError):
        return None


def worst_price(provider: str, model: str, max_input: int, max_output: int) -> Decimal | None:
    """Return the most that a request can cost, allowing for the dearer rate of writes to a prompt cache."""
    usages = (Usage(model, max_input, max_output, cache_creation=written) for written in (0, max_input))
    return max(filter(None, (price_of(usage, provider, model) for usage in usages)), default=None)
