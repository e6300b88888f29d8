"""The log, code dumps and perf maps: JITKERN_VERBOSE, JITKERN_DUMP and JITKERN_PERF_MAP."""

import logging
import os
import re

from jitkern.runtime.key import CodeKey

log = logging.getLogger("jitkern")


def announce(key: CodeKey, address: int, code: bytes) -> None:
    """Report newly mapped code wherever the environment asks. A failure to write is only logged."""
    log.debug("generated %r: %d bytes at %#x", key, len(code), address)
    try:
        if folder := os.environ.get("JITKERN_DUMP"):
            os.makedirs(folder, exist_ok=True)
            with open(os.path.join(folder, _symbol(key) + ".bin"), "wb") as dump:
                dump.write(code)
        if _is_on("JITKERN_PERF_MAP"):
            with open(f"/tmp/perf-{os.getpid()}.map", "a", opener=_open_no_link) as perf_map:
                perf_map.write(f"{address:x} {len(code):x} {_symbol(key)}\n")
    except OSError as error:
        log.warning("cannot write JITKERN_DUMP or JITKERN_PERF_MAP output: %s", error)


def _symbol(key: CodeKey) -> str:
    """Return a name that is safe as a file name and as a line of a perf map."""
    return f"jitkern_{re.sub(r'[^A-Za-z0-9_]+', '_', key.name)[:100]}_{key.digest:016x}"


def _open_no_link(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)  # anyone can plant a link in /tmp


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


if _is_on("JITKERN_VERBOSE"):
    log.setLevel(logging.DEBUG)
    if not log.hasHandlers():
        _handler = logging.StreamHandler()
        _handler.setFormatter(logging.Formatter("%(name)s: %(message)s"))
        # Stay quiet if the program sets up logging later, or each line would appear twice.
        _handler.addFilter(lambda _: not logging.getLogger().handlers)
        log.addHandler(_handler)
