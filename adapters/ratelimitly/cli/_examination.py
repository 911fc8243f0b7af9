"""The doctor's report, and its checks of the service: key, policy, DNS and each replica."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from math import ceil
from typing import Any, Literal

import click

from ratelimitly_core import AuthKeyInfo, FixedSchedule, RequestPolicy, ServerEndpoint

from .._environment import DNS_SERVER_VARIABLE
from .._stores.service.dns import NO_ANSWER, LookupFailed, look_up
from ._probe import Measurement, measure

# A round shorter than this many round trips ends before many of its replies arrive.
_LEAST_HEADROOM = 1.5
_COMFORTABLE_HEADROOM = 2
_DEFAULT_UNIT_MS = 20
# (replay_count, final_receive_units), from the default down to a single round.
_POLICY_SHAPES = ((1, 1), (1, 0), (0, 0))
_NOTABLE_CLOCK_OFFSET_MS = 5000
_COLOURS = {"ok": "green", "warning": "yellow", "error": "red"}


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "warning", "error"]
    detail: str
    fix: str | None = None


@dataclass
class Examination:
    findings: list[Finding] = field(default_factory=list)
    measurements: list[Measurement] = field(default_factory=list)
    suggestion: RequestPolicy | None = None

    @property
    def ok(self) -> bool:
        return all(finding.status != "error" for finding in self.findings)

    def as_text(self) -> str:
        # Plain lines, not a table: wrapping would break the code and names that users copy.
        lines = []
        for finding in self.findings:
            status = click.style(f"{finding.status:7}", _COLOURS[finding.status])
            lines.append(f"{status}  {finding.check:7}  {finding.detail}")
        fixes = dict.fromkeys(f"- {finding.fix}" for finding in self.findings if finding.fix)
        return "\n".join([*lines, "", "What to fix:" if fixes else "Nothing to fix.", *fixes])

    def as_json(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "findings": [asdict(finding) for finding in self.findings],
            "replicas": [
                {
                    "server_id": each.endpoint.server_id,
                    "address": each.address,
                    "usable": each.usable,
                    "probes_sent": each.sent,
                    "round_trips_ms": [round(value, 3) for value in each.round_trips_ms],
                }
                for each in self.measurements
            ],
            "suggested_policy": self.suggestion
            and {
                "unit_ms": self.suggestion.unit_ms,
                "replay_count": self.suggestion.replay_count,
                "final_receive_units": self.suggestion.final_receive_units,
                "code": policy_as_code(self.suggestion),
            },
        }


def examine_service(
    auth_info: AuthKeyInfo,
    dns_srv: str | None,
    dns_server: str | None,
    policy: RequestPolicy,
    probes: int,
    timeout_s: float,
) -> Examination:
    endpoints, of_dns = _discover(dns_srv or auth_info.default_dns_srv, dns_server)
    measurements = measure(auth_info, endpoints, probes, timeout_s)
    usable = [each for each in measurements if each.usable]
    allowed_ms = auth_info.dedup_ttl_ms_max
    suggestion = suggest_policy(_deciding_round_trip_ms(usable) if usable else 0, allowed_ms)
    if suggestion:
        fix = f"Pass policy={policy_as_code(suggestion)} to the client."
    else:
        fix = (
            f"No policy fits this link into the key's {allowed_ms} ms. Get a key with a higher "
            "dedup_ttl_ms_max, or run nearer to the servers."
        )
    findings = [_judge_key(auth_info), _judge_policy(policy, allowed_ms, fix), *of_dns]
    findings += judge_replicas(measurements)
    if usable:
        findings.append(judge_link(policy, usable, fix))
    needs_a_policy = any(finding.fix == fix for finding in findings)
    return Examination(findings, measurements, suggestion if needs_a_policy else None)


def _discover(domain: str, dns_server: str | None) -> tuple[list[ServerEndpoint], list[Finding]]:
    named_server = dns_server or os.environ.get(DNS_SERVER_VARIABLE, "").strip()
    asked = f"the DNS server {named_server}" if named_server else "the system's DNS server"
    try:
        found = look_up(domain, dns_server, patient=True)
    except LookupFailed as error:
        fix = (
            f"Check that {asked} is the one you mean ({DNS_SERVER_VARIABLE}) and is up, and that "
            "the key or dns_srv names your tenant. A local key needs both lines that "
            "`ratelimitly serve` prints."
        )
        return [], [Finding("dns", "error", str(error), fix)]
    fix = "Each SRV target must start with s-<server id>, and have a port and an address."
    findings = [
        Finding("dns", "warning", f"skipped {target}: {reason}", fix)
        for target, reason in found.skipped
        if reason != NO_ANSWER
    ]
    if found.unresolved:
        names = ", ".join(f"s-{server_id}" for server_id in found.unresolved)
        detail = f"an address lookup got no answer for {names}"
        fix = f"Check that {asked} answers both A and AAAA queries for each SRV target."
        findings.append(Finding("dns", "warning", detail, fix))
    if found.endpoints:
        servers = len({endpoint.server_id for endpoint in found.endpoints})
        detail = f"{servers} server{'s' * (servers > 1)} for {domain}, from {asked}"
        return found.endpoints, [Finding("dns", "ok", detail), *findings]
    return [], [Finding("dns", "error", f"no SRV target of {domain} is usable", fix), *findings]


def suggest_policy(round_trip_ms: float, dedup_ttl_ms_max: int) -> RequestPolicy | None:
    """The policy with the most rounds that suits the link and the key, if any can."""
    wanted_ms = max(_DEFAULT_UNIT_MS, 10 * ceil(_COMFORTABLE_HEADROOM * round_trip_ms / 10))
    for replays, final_units in _POLICY_SHAPES:
        unit_ms = min(wanted_ms, dedup_ttl_ms_max // (1 + replays + final_units))
        if unit_ms > round_trip_ms * (_LEAST_HEADROOM if replays else 1):
            return RequestPolicy(unit_ms, replays, FixedSchedule(1), final_units)
    return None


def policy_as_code(policy: RequestPolicy) -> str:
    if (policy.replay_count, policy.final_receive_units) == _POLICY_SHAPES[0]:
        return f"default_request_policy(unit_ms={policy.unit_ms})"
    return (
        f"RequestPolicy({policy.unit_ms}, {policy.replay_count}, FixedSchedule(1), "
        f"final_receive_units={policy.final_receive_units})"
    )


def _judge_key(auth_info: AuthKeyInfo) -> Finding:
    detail = f"{auth_info.auth_type} key with id {auth_info.key_id}"
    if auth_info.auth_type == "cookie":
        fix = "Outside a private network, use an rl-aes key."
        return Finding("key", "warning", f"{detail}, whose secret travels in clear", fix)
    return Finding("key", "ok", detail)


def _judge_policy(policy: RequestPolicy, allowed_ms: int, fix: str) -> Finding:
    horizon_ms = policy.calculate_horizon_ms()
    detail = f"the horizon is {horizon_ms} ms, and the key allows {allowed_ms} ms"
    if horizon_ms <= allowed_ms:
        return Finding("policy", "ok", detail)
    return Finding("policy", "error", detail, fix)


def judge_link(policy: RequestPolicy, usable: Sequence[Measurement], fix: str) -> Finding:
    round_trip_ms = _deciding_round_trip_ms(usable)
    horizon_ms = policy.calculate_horizon_ms()
    detail = f"a round trip takes {round_trip_ms:.1f} ms"
    if round_trip_ms * _LEAST_HEADROOM <= policy.unit_ms:
        return Finding("link", "ok", f"{detail}, well within the unit of {policy.unit_ms} ms")
    if min(each.median_ms for each in usable) >= horizon_ms:
        return Finding("link", "error", f"{detail}, so requests time out at {horizon_ms} ms", fix)
    detail += f", so a unit of {policy.unit_ms} ms is tight: rounds end before replies arrive"
    return Finding("link", "warning", detail, fix)


def _deciding_round_trip_ms(usable: Sequence[Measurement]) -> float:
    """The first round waits for the oldest server, at the fastest of its addresses."""
    oldest_id = usable[0].endpoint.server_id
    return min(each.median_ms for each in usable if each.endpoint.server_id == oldest_id)


def judge_replicas(measurements: Sequence[Measurement]) -> Iterator[Finding]:
    """One finding an endpoint, and then what they mean together."""
    usable = [each for each in measurements if each.usable]
    for each in measurements:
        where = f"s-{each.endpoint.server_id} at {each.address}"
        if not each.usable:
            problem, fix = _why_unusable(each, others_work=bool(usable))
            yield Finding("replica", "warning" if usable else "error", f"{where}: {problem}", fix)
            continue
        answered = len(each.round_trips_ms)
        detail = f"{where}: {each.median_ms:.1f} ms, {answered} of {each.sent} probes answered"
        if answered == each.sent:
            yield Finding("replica", "ok", detail)
        else:
            fix = "Look for packet loss on the way. A higher replay_count rides out more of it."
            yield Finding("replica", "warning", detail, fix)
    if not usable:
        return
    if usable[0].endpoint.server_id != measurements[0].endpoint.server_id:
        yield Finding(
            "replica",
            "warning",
            "the oldest server gives no answer, so each decision waits out its first round",
            "Bring that server back, or have it taken out of DNS.",
        )
    offset_ms = min((each.clock_offset_ms for each in usable), key=abs)
    if abs(offset_ms) > _NOTABLE_CLOCK_OFFSET_MS:
        direction = "ahead of" if offset_ms > 0 else "behind"
        yield Finding(
            "clock",
            "warning",
            f"this machine's clock is {abs(offset_ms) / 1000:.0f} s {direction} the servers'",
            "Synchronise it (NTP): servers ignore requests whose timestamp is far off.",
        )


def _why_unusable(seen: Measurement, *, others_work: bool) -> tuple[str, str]:
    if seen.round_trips_ms:
        return (
            f"it answers as s-{seen.answered_as}, so clients drop its replies",
            "The server has restarted. Wait for the SRV record to expire, or have it corrected.",
        )
    if seen.send_error:
        return (
            f"can't send there ({seen.send_error})",
            "Check this machine's routes and firewall, and that it has that IP version.",
        )
    if seen.port_closed:
        return (
            "the port is closed",
            "Start the server, or check the SRV record's port and any firewall that rejects UDP.",
        )
    if seen.invalid_replies:
        return (
            "its replies are not valid for this key",
            "Check that the SRV record names an r-server, and that nothing rewrites datagrams.",
        )
    if others_work:
        return "no reply", "The key works elsewhere, so check this server and the path to it."
    return (
        "no reply",
        "Servers meet a wrong key with silence. Check that the key is current and meant for these "
        "servers, that this machine's clock is right, and that UDP gets out and back in.",
    )
