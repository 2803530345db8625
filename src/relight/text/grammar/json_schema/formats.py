"""A pattern for each string format of JSON Schema, and for those that pydantic and Zod add without a pattern.

Each is within what validators and those libraries accept. llguidance's own are not: it allows February 29 in any year,
a leap second in any minute, and an email address with no dot in its domain.
"""

_HEX = "[0-9a-fA-F]"

_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(?:\.\d{{1,9}})?(?:Z|[+-]{_MINUTE})"
_COUNT = r"\d{1,6}"  # more would overflow Python's timedelta
_HOURS = f"T(?:{_COUNT}H(?:{_COUNT}M(?:{_COUNT}S)?)?|{_COUNT}M(?:{_COUNT}S)?|{_COUNT}S)"
_DAYS = f"(?:{_COUNT}Y(?:{_COUNT}M(?:{_COUNT}D)?)?|{_COUNT}M(?:{_COUNT}D)?|{_COUNT}D)"

_BYTE = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_BYTE}(?:\.{_BYTE}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"


def _ipv6() -> str:
    """Write out the addresses: eight groups, or at most seven around a double colon."""
    forms = [f"{_GROUP}(?::{_GROUP}){{7}}"]
    for num_before in range(8):
        before = f"{_GROUP}(?::{_GROUP}){{{num_before - 1}}}" if num_before else ""
        after = f"(?:{_GROUP}(?::{_GROUP}){{0,{6 - num_before}}})?" if num_before < 7 else ""
        forms.append(f"{before}::{after}")
    return f"(?:{'|'.join(forms)})"


def _ipv4_network() -> str:
    """Write out the networks. The bits past a network's prefix must be zero."""
    forms = [r"0\.0\.0\.0/0"]
    for length in range(1, 33):
        num_whole, num_bits = divmod(length - 1, 8)
        last = _BYTE if num_bits == 7 else "|".join(map(str, range(0, 256, 128 >> num_bits)))
        forms.append(rf"(?:{_BYTE}\.){{{num_whole}}}(?:{last})(?:\.0){{{3 - num_whole}}}/{length}")
    return f"(?:{'|'.join(forms)})"


def _ipv6_network() -> str:
    """Write out the networks whose prefix takes in all the groups that they spell."""
    forms = [f"{_IPV6}/128", "::/0"]
    for num_groups in range(1, 8):
        lengths = "|".join(map(str, range(16 * num_groups, 128)))
        forms.append(f"(?:{_GROUP}:){{{num_groups}}}:/(?:{lengths})")
    return f"(?:{'|'.join(forms)})"


_IPV6 = _ipv6()
_IPV4_NETWORK, _IPV6_NETWORK = _ipv4_network(), _ipv6_network()
_IPV4_INTERFACE = rf"{_IPV4}/(?:3[0-2]|[12]?\d)"
_IPV6_INTERFACE = rf"{_IPV6}/(?:12[0-8]|1[01]\d|[1-9]?\d)"

_LABEL = r"[A-Za-z\d](?:[A-Za-z\d-]{0,38}[A-Za-z\d])?"
_LONG_LABEL = r"[A-Za-z\d](?:[A-Za-z\d-]{0,61}[A-Za-z\d])?"
_HOSTNAME = rf"(?=.{{1,253}}$){_LONG_LABEL}(?:\.{_LONG_LABEL})*"
_ATOM = r"[\w+-]+(?:'[\w+-]+)*"
_MAILBOX = rf"{_ATOM}(?:\.{_ATOM})*@(?:{_LABEL}\.){{1,4}}[A-Za-z]{{2,24}}"
_EMAIL = f"(?=[^@]{{1,64}}@){_MAILBOX}"  # at most 253 characters

_URI_CHARACTER = rf"(?:[\w.~!$&'()*+,;=:@-]|%{_HEX}{{2}})"
_PATH = f"(?:/{_URI_CHARACTER}*)*"
_QUERY = rf"(?:\?(?:{_URI_CHARACTER}|[/?])*)?(?:#(?:{_URI_CHARACTER}|[/?])*)?"
_HOST = rf"(?:(?:[\w-]+\.)*[A-Za-z][\w-]*|{_IPV4}|\[{_IPV6}\])"
_PORT = r"(?:\d{1,4}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])"
_AUTHORITY = rf"(?:(?:[\w.~!$&'()*+,;=:-]|%{_HEX}{{2}})+@)?{_HOST}(?::{_PORT})?"
_URI = rf"(?:[A-Za-z][A-Za-z\d+.-]*:(?://{_AUTHORITY}|///{_URI_CHARACTER}*|{_URI_CHARACTER}+){_PATH}{_QUERY})"
_URI_REFERENCE = rf"{_URI}|(?:/?(?:[\w.~!$&'()*+,;=@-]|%{_HEX}{{2}})+{_PATH}|/)?{_QUERY}"
_POINTER = r"(?:/(?:[^/~]|~[01])*)*"

_REGEX_ATOM = r"(?:[^\\^$*+?()\[\]{}|]|\\[dwsDWS\\^$.*+?()\[\]{}|/]|\[\^?(?:[\w .]|a-z|A-Z|0-9|\\[dws])+\])"
_QUANTIFIER = r"(?:[*+?]|\{\d\d?,?\})?"
_REGEX_GROUP = rf"\((?:{_REGEX_ATOM}{_QUANTIFIER}|\|)*\)"

BASE64 = r"(?:[A-Za-z\d+/]{4})*(?:[A-Za-z\d+/][AQgw]==|[A-Za-z\d+/]{2}[AEIMQUYcgkosw048]=)?"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|{_COUNT}W)",
    "email": _EMAIL,
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "uri-reference": _URI_REFERENCE,
    "uuid": _uuid(),
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(?:0|[1-9]\d*)(?:#|{_POINTER})",
    # pydantic's
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",
    "ipv4network": _IPV4_NETWORK,
    "ipv6network": _IPV6_NETWORK,
    "ipvanynetwork": f"{_IPV4_NETWORK}|{_IPV6_NETWORK}",
    "base64": BASE64,
    "fraction": r"-?\d+(?:\.\d+|/[1-9]\d*)?",
}
# These leave out much that the format allows, so a schema that is not strict does without them.
NARROW_FORMATS = {
    "idn-email": _EMAIL,
    "idn-hostname": _HOSTNAME,
    "iri": _URI,
    "iri-reference": _URI_REFERENCE,
    "uri-template": rf"(?:[\w.~!$&()*+,;=:@/?#-]|%{_HEX}{{2}}|\{{[+#./;?&]?\w+(?:,\w+)*\}})*",
    "regex": rf"\^?(?:(?:{_REGEX_ATOM}|{_REGEX_GROUP}){_QUANTIFIER}|\|)*\$?",
}


def format_pattern(name: str, *, strict: bool) -> str | None:
    """Return the pattern that enforces a format. Any other format only annotates, as JSON Schema has it."""
    body = FORMATS.get(name) or (NARROW_FORMATS.get(name) if strict else None)
    return body and f"^(?:{body})$"
