"""Removes passwords and signatures from URLs. All that is shown or stored goes through here."""

import re

LOGIN = re.compile(
    r"(?<=://)[^/:\s\[]*:(?!\d+[/?])\S*@"  # NAME:PASSWORD@, where the password is not a port
    r"|(?<=://)(?<!abfs://)(?<!abfss://)[^/?\s]*@"  # TOKEN@. In Azure's URLs that is a container
)
QUERY = re.compile(r"""(://[^?\s'"]*)\?[^\s'"]*""")


def without_credentials(text: str) -> str:
    """Return the text with the user, the password and the query of each URL in it removed."""
    return QUERY.sub(r"\1", LOGIN.sub("", text))
