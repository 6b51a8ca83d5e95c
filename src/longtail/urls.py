"""Takes URLs apart, and keeps their passwords and signatures out of all that is stored or shown.

A process holds its URLs whole. They are redacted as they leave it: in errors, warnings, logs and
stored settings.
"""

import re
from collections import Counter
from collections.abc import Iterable

_MASK = "***"

# A password may hold any character, but a port is none. In git's URLs, `a:b@` names a revision.
_PASSWORD = re.compile(
    r"(?<!git)(?<!github)://(?:[^\s/:\[]*:(?![:\s]|\d+(?:[/\s]|$))[^\n]*?@(?:[^\s/]*@)?)"
)
# With no password, the name is a token on the web. Elsewhere it is an account or a container.
_TOKEN = re.compile(r"\b(https?|rediss?)://[^\s/?]+@", re.IGNORECASE)
_QUERY = re.compile(r"([?&#])(\S+?)(?=::|['\"]?[.,;:)]*(?:\s|$))")
_SECRET_NAME = re.compile(
    r"sig|token|key|secret|pass|pwd|auth|cred|jwt|mac|code|sess|sas|ticket|hash", re.IGNORECASE
)
_PLAIN_VALUE = re.compile(r"[a-z]{0,8}(\.[a-z]{1,7})*|[0-9.-]{1,10}|True|False")
_WRAPPER = re.compile(r"(\w*cached?|dir)(://)?")  # A link of a chain with no path of its own.


def redacted(text: str) -> str:
    """Masks with `***` each URL's `user:password` in `text`, and a query that may hold a secret.

    The whole query goes, so a file has one redacted URL however often it is signed again.
    """
    if "://" not in text:
        return text
    text = _TOKEN.sub(rf"\1://{_MASK}@", _PASSWORD.sub(f"://{_MASK}@", text))
    return _QUERY.sub(lambda found: found[1] + _MASK if _is_secret(found[2]) else found[0], text)


def is_redacted(url: str) -> bool:
    """Whether a URL has had a secret masked, and so opens nothing."""
    return f"://{_MASK}@" in url or any(mark + _MASK in url for mark in "?&#")


def redacted_names(paths: Iterable[str]) -> dict[str, str]:
    """Maps redacted names to their paths. Paths that differ only in their secrets are numbered."""
    names, seen = {}, Counter[str]()
    for path in paths:
        seen[name := redacted(path)] += 1
        names[name if seen[name] == 1 else f"{name} ({seen[name]})"] = path
    return names


def link_with_the_path(url: str) -> str:
    """Finds the link of a chained URL that names the file."""
    # In `simplecache::zip://day/a.csv::s3://b/c.zip`, that is `zip://day/a.csv`.
    return next((link for link in url.split("::") if not _WRAPPER.fullmatch(link)), url)


def with_path(url: str, path: str, other: str) -> str:
    """Changes `url`, whose file system calls it `path`, to name `other`. The rest is kept."""
    link = link_with_the_path(url)
    if "://" in other:  # On the web, a path is a whole URL.
        return url.replace(link, other, 1)
    start, mark, query = (link, "", "") if "?" in path else link.partition("?")
    was, now = ([*filter(None, each.split("/"))] for each in (path, other))
    shared = sum(was[: n + 1] == now[: n + 1] for n in range(len(was)))
    protocol, _, place = start.partition("://")
    parts = place.rstrip("/").split("/") if place.strip("/") else []
    kept = parts[: max(len(parts) - len(was) + shared, 0)]
    return url.replace(link, f"{protocol}://{'/'.join(kept + now[shared:])}{mark}{query}", 1)


def _is_secret(query: str) -> bool:
    """Whether a query may hold a secret."""
    # Only short words and numbers under harmless names are safe, as in `?day=3&format=csv`.
    for name, equals, value in (pair.partition("=") for pair in re.split("[?&#]", query)):
        if not re.fullmatch(r"[\w.%\[\]-]+", name):
            continue  # The `?` is a glob's.
        if not equals and len(name) >= 12 and not re.search(r"\.[a-z]{2,7}$", name):
            return True
        if equals and (_SECRET_NAME.search(name) or not _PLAIN_VALUE.fullmatch(value)):
            return True
    return False
