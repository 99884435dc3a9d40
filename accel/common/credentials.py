"""Keeping passwords, tokens and the signatures of URLs out of all that is shown or stored."""

import re
from typing import Any

_HIDDEN = "***"
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}\b")
_URL = re.compile(r"[a-z][a-z0-9+]+://\S+$")
_URL_IN_TEXT = re.compile(r"://\S*[^\s:,.;)]")
_USER_AND_PASSWORD = re.compile(r"(?<=://)[^/?#\s]*@")
_QUERY = re.compile(r"\?([^\s#!'\"]*=[^\s#!'\"]*)")
# The parts of the signatures of S3, Cloud Storage, Azure and CloudFront, and the usual names of tokens.
_CREDENTIAL = re.compile(
    r"x-(amz|goog)-[\w-]+|\w*(signature|token|secret|password)|(aws)?access_?key_?id|googleaccessid|api_?key|auth|jwt"
    r"|expires|policy|key-pair-id|sig|s[eptvr]|spr|sip|sk(oid|tid|[tesv])",
    re.IGNORECASE,
)
# A plain `token` is as often one of a vocabulary, and a reader's `fields` name columns.
_SECRET_KEY = re.compile(
    r"(?<!\.fields)\.(options\.token|(use_auth|auth|access|api|hf|hub)_token|api_?key|password|secret(_key)?)$",
    re.IGNORECASE,
)


def without_credentials(text: str) -> str:
    """Return a URL without its password and its signature. That stays the same when the URL is signed anew."""

    def without_signature(query: re.Match[str]) -> str:
        kept = [part for part in query[1].split("&") if not _CREDENTIAL.fullmatch(part.partition("=")[0])]
        return "?" + "&".join(kept) if kept else ""

    return _QUERY.sub(without_signature, _USER_AND_PASSWORD.sub("", text))


def without_secrets_in(message: str) -> str:
    """Return a message without the credentials of the URLs in it, and without tokens of the Hugging Face hub."""
    return _HUB_TOKEN.sub(_HIDDEN, _URL_IN_TEXT.sub(lambda url: without_credentials(url[0]), message))


def without_secrets(config: Any, key: str = "") -> Any:
    """Return a config as it may be stored or shown."""
    if isinstance(config, dict):
        return {name: without_secrets(value, f"{key}.{name}") for name, value in config.items()}
    if isinstance(config, list):
        return [without_secrets(value, key) for value in config]
    if not isinstance(config, str):
        return config
    if _SECRET_KEY.search(key) or _HUB_TOKEN.fullmatch(config):
        return _HIDDEN
    return without_credentials(config) if _URL.match(config) else config
