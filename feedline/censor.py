"""Removes passwords, tokens and signatures from text that is shown or stored."""

import os
import re

LOGIN = re.compile(
    r"(?<=://)[^/:\s\[]*:(?!\d+[/?])\S*@"  # NAME:PASSWORD@, where the password is not a port
    r"|(?<=://)(?<!abfs://)(?<!abfss://)[^/?\s]*@"  # TOKEN@. In Azure's URLs that is a container
)
QUERY = re.compile(r"""(://[^?\s'"]*)\?[^\s'"]*""")
WITHHELD = "???"  # OmegaConf's mark for a value that must be given
KNOWN: set[str] = set()  # the secrets that this process was given, which an error may quote


def without_credentials(text: str) -> str:
    """Return the text with the user, the password and the query of each URL in it removed."""
    return QUERY.sub(r"\1", LOGIN.sub("", text))


def censored(report: str) -> str:
    """Remove the command's secrets from a report, which may quote anyone's error."""
    report = without_credentials(report)
    for secret in sorted(KNOWN, key=len, reverse=True):
        # A message needs its paths, and a short text could be part of any word.
        if len(secret) > 7 and not (secret.startswith("/") or os.path.exists(secret)):
            report = report.replace(secret, WITHHELD)
    return report
