"""Start-up code that needs only the standard library, since it may run in another Python than ours."""
