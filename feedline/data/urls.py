"""A URL may hold a password or a signature, so all that is shown or stored goes through here."""

import re

LOGIN = re.compile(
    r"(?<=://)[^/:\s\[]*:(?!\d+[/?])\S*@"  # NAME:PASSWORD@, where the password is not a port
    r"|(?<=://)(?<!abfs://)(?<!abfss://)[^/?\s]*@"  # TOKEN@. In Azure's URLs that is a container
)
QUERY = re.compile(r"""(://[^?\s'"]*)\?[^\s'"]*""")


def without_credentials(text: str) -> str:
    """Each URL in it loses its user, its password and its query."""
    return QUERY.sub(r"\1", LOGIN.sub("", text))
