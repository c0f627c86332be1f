"""Keep the passwords and signatures of URLs out of messages, indexes and states."""

import re

_PASSWORD = re.compile(r"(?<=://)[^\s/:@]*:[^\s/]*@")
_WEB_USER = re.compile(r"(https?://)[^\s/]*@")  # a token often stands alone there
_WEB_QUERY = re.compile(r"(https?://[^\s?]*)\?[^\s'\"]*")
# In other URLs a question mark is part of a glob, unless a name and a value follow.
_OTHER_QUERY = re.compile(r"(://[^\s?]*)\?[\w-]+=[^\s'\"]*")


def without_passwords(text: str) -> str:
    if "@" not in text:
        return text
    return _WEB_USER.sub(r"\1", _PASSWORD.sub("", text))


def without_secrets(text: str) -> str:
    "`text`, with no password and no query in any URL in it."
    text = without_passwords(text)
    if "?" not in text:
        return text
    return _OTHER_QUERY.sub(r"\1", _WEB_QUERY.sub(r"\1", text))
