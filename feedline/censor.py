"""The one filter for secrets, through which all that is printed or saved passes.

`remember` learns the secrets from the settings and the environment. `censored` removes them from
any text, and `public` says what may be saved of a setting.
"""

import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO, Any
from urllib.parse import quote, unquote

WITHHELD = "???"  # OmegaConf's mark for a value that must be given
KNOWN: set[str] = set()  # the secrets that this process was given

# These three match how a name ends, once it is in snake case. A few words count anywhere in it.
SECRET_NAME = re.compile(
    r"(token|passw(or)?d|passphrase|secret|credential|auth|authorization|cookie|dsn|jwt"
    r"|connection_?string|session_?id|(api|access|secret|private|account|hf)_?key"
    r"|(^|_)(pass|pwd?|pat)|webhook(_url)?|token_(value|string))s?\d*$|passw(or)?d|(^|_)secret_"
)
ORDINARY_NAME = re.compile(
    r"(^|_)((class|cls|reg|mask|pad|bos|eos|sep|unk)_token|(high|low|band|forward)_pass"
    r"|(image|target|label|mask)_key)s?$"
)
DOUBTFUL_NAME = re.compile(r"(key|sig|signature)s?$")  # a secret, unless its value is FIELD_NAME
FIELD_NAME = re.compile(r"([A-Z]?[a-z]{1,15}\d{0,2}([_./]|$))*")  # such as fine_label

LOGIN = re.compile(
    r"(?<=://)[^/:\s\0\[]*:(?!\d+[/?])[^\s\0]*@"  # NAME:PASSWORD@, where the password is not a port
    r"|(?<=://)(?<!abfs://)(?<!abfss://)[^/?\s\0]*@"  # TOKEN@. In Azure's URLs that is a container
)
QUERY = re.compile(r"""(://[^?\s\0'"]*)\?[^\s\0'"]*""")
PAIR = re.compile(  # NAME=VALUE or NAME: VALUE, in a DSN, a header or a query, but not in a path
    r"""(?<![^\s;&?'"{])([\w-]+)['"]? ?[=:] ?['"]?([^\s;&'"]+)"""
)
SCHEME = re.compile(r"\b(?:Bearer|Basic) (\S{8,})")
BARE_DSN = re.compile(r"^\w+:([^/\s]+)@(?:tcp\(|[\w.-]+[:/])")  # me:PASSWORD@host/db
REFERENCE = re.compile(r"\$\{[\w.:]+\}$")  # it has no default, which could be the secret


def is_secret(key: str, value: str) -> bool:
    """Return whether a dotted key, or a section above it, is named as a secret is."""
    names = re.sub("-|(?<=[a-z])(?=[A-Z])", "_", key).lower().lstrip("+").split(".")
    names = [name for name in names if not ORDINARY_NAME.search(name)]
    if any(map(SECRET_NAME.search, names)):
        return True
    return any(map(DOUBTFUL_NAME.search, names[-1:])) and not FIELD_NAME.fullmatch(value)


def secrets_inside(text: str) -> Iterator[str]:
    """Yield the secrets in a header or a connection string, such as "host=db password=WORD"."""
    yield from (value for name, value in PAIR.findall(text) if is_secret(name, value))
    yield from SCHEME.findall(text) + BARE_DSN.findall(text)


def without_credentials(text: str) -> str:
    """Return the text with the user, the password and the query of each URL in it removed."""
    return QUERY.sub(r"\1", LOGIN.sub("", text)) if "://" in text else text


def public(key: str, value: Any) -> Any:
    """Return a setting's value as it may be saved: WITHHELD, if it is a secret or has one."""
    if isinstance(value, dict):
        return {name: public(f"{key}.{name}", each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [public(key, each) for each in value]
    if not isinstance(value, str):  # use_token=true and num_tokens=16384 are only settings
        is_code = isinstance(value, int) and value > 999 and not key.endswith("tokens")
        return WITHHELD if is_code and is_secret(key, "") else value
    if REFERENCE.search(value.rpartition("@")[0] or value):  # in a URL, the login ends at the @
        return value
    value = without_credentials(value)
    repeats = any(each in value and not FIELD_NAME.fullmatch(each) for each in KNOWN)
    return WITHHELD if repeats or is_secret(key, value) or any(secrets_inside(value)) else value


def remember(key: str, value: str, secret: bool = False) -> None:
    """Add a setting's secrets to KNOWN: all of the value, if `secret` or its key says so."""
    found = [*secrets_inside(value), *[value] * (secret or is_secret(key, value))]
    found += (login[:-1].split(":", 1)[-1] for login in LOGIN.findall(value))
    if "cookie" in f"{key} {value}".lower():
        found += re.findall(r"=([^;\s]+)", value)
    for text in found:
        # A message needs its paths, and a short word or number could be part of any other.
        is_telling = len(text) > 7 or (len(text) > 5 and not (text.isalpha() or text.isdigit()))
        if is_telling and "${" not in text and not os.path.exists(text):
            KNOWN.update([text, repr(text)[1:-1], unquote(text), quote(os.fsencode(text), "")])


def censored(value: Any) -> Any:
    """Return a text, or dicts and lists that hold texts, with no known secret or URL's login."""
    if isinstance(value, dict):
        return {name: censored(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(censored, value))
    if isinstance(value, str):
        value = without_credentials(value)
        for secret in sorted(KNOWN, key=len, reverse=True):
            value = value.replace(secret, WITHHELD)
    return value


def censor_output(secrets: Iterable[str] = ()) -> None:
    """Filter all that this process prints. A new process is handed its parent's `secrets`."""
    KNOWN.update(secrets)
    for stream in sys.stdout, sys.stderr:  # in place, since loggers and bars may hold them already
        stream.write = partial(write_censored, stream)  # type: ignore[method-assign]
    for handler in logging.root.handlers:  # such as the file of hydra/job_logging
        handler.format = partial(format_censored, handler)  # type: ignore[method-assign]


def write_censored(stream: IO[str], text: str) -> int:
    return type(stream).write(stream, censored(text))


def format_censored(handler: logging.Handler, record: logging.LogRecord) -> str:
    return censored(type(handler).format(handler, record))
