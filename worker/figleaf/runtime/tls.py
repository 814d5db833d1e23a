"""Certificate verification for outbound connections, and the causes of its failures."""

import ssl


def allow_private_cas(context: ssl.SSLContext) -> ssl.SSLContext:
    """Return `context` without VERIFY_X509_STRICT. The chain and host name are still verified.

    The flag rejects a CA with no key-usage extension, which `openssl req -x509` makes by default
    and curl accepts.
    """
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def find_tls_error(error: BaseException | None) -> ssl.SSLError | None:
    """Return the OpenSSL error in the exception chain of `error`, or None if there is none."""
    while error is not None:
        # aiohttp's wrappers subclass SSLError, but lack the attributes that OpenSSL sets.
        if isinstance(error, ssl.SSLError) and getattr(error, "reason", None):
            return error
        error = error.__cause__ or error.__context__
    return None


def describe_tls_error(error: BaseException) -> str | None:
    """Return the cause of the TLS failure that `error` wraps, or None if it wraps none."""
    if isinstance(tls_error := find_tls_error(error), ssl.SSLCertVerificationError):
        return f"the TLS certificate was rejected: {tls_error.verify_message.rstrip('.')}"
    return f"TLS failed: {tls_error.reason.lower().replace('_', ' ')}" if tls_error else None
