"""The doctor's checks, in order. Each runs if what it needs has passed."""

import os
from dataclasses import asdict, dataclass, field
from typing import Any

from ratelimitly_core import InvalidKey, RequestPolicy, ServerEndpoint, parse_auth_key

from .._environment import DNS_SERVER_VARIABLE, KEY_VARIABLE, MEMORY, names_memory, url_in
from .._extras import needs_extra
from .._stores.service.dns import NO_ANSWER, LookupFailed, look_up
from ._common import read_key
from ._diagnosis import (
    Finding,
    address_of,
    deciding_round_trip_ms,
    judge_key,
    judge_link,
    judge_policy,
    judge_replicas,
    policy_as_code,
    suggest_policy,
)
from ._probe import Measurement, measure


@dataclass
class Examination:
    findings: list[Finding] = field(default_factory=list)
    measurements: list[Measurement] = field(default_factory=list)
    suggestion: RequestPolicy | None = None

    @property
    def ok(self) -> bool:
        return all(finding.status != "error" for finding in self.findings)

    def as_json(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "findings": [asdict(finding) for finding in self.findings],
            "replicas": [
                {
                    "server_id": each.endpoint.server_id,
                    "address": address_of(each.endpoint),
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


def examine(
    key_file: str | None,
    dns_srv: str | None,
    dns_server: str | None,
    policy: RequestPolicy,
    probes: int,
    timeout_s: float,
) -> Examination:
    try:
        text = read_key(key_file)
        if names_memory(text):
            detail = f"{MEMORY} keeps limits inside each process: there is no server to examine"
            fix = f"To share limits between processes, set {KEY_VARIABLE} to a Redis URL or a key."
            return Examination([Finding("key", "warning", detail, fix)])
        if url_in(text):
            with needs_extra("redis"), needs_extra("redis", "hiredis"):
                from ._redis_examination import examine_redis

            return Examination(examine_redis(url_in(text), probes))
        auth_info = parse_auth_key(text)
    except (InvalidKey, ModuleNotFoundError) as error:
        return Examination([Finding("key", "error", "there is no usable key", str(error))])

    endpoints, dns_findings = _discover(dns_srv or auth_info.default_dns_srv, dns_server)
    measurements = measure(auth_info, endpoints, probes, timeout_s)
    usable = [each for each in measurements if each.usable]
    round_trip_ms = deciding_round_trip_ms(usable) if usable else 0
    suggestion = suggest_policy(round_trip_ms, auth_info.dedup_ttl_ms_max)

    policy_finding = judge_policy(policy, auth_info, suggestion)
    link_findings = [judge_link(policy, auth_info, usable, suggestion)] if usable else []
    policy_is_fine = all(each.status == "ok" for each in (policy_finding, *link_findings))
    findings = [judge_key(auth_info), policy_finding, *dns_findings]
    findings += [*judge_replicas(measurements), *link_findings]
    return Examination(findings, measurements, None if policy_is_fine else suggestion)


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
