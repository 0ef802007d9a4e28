"""The command that checks a machine: `doctor`."""

from collections import Counter
from typing import Any

import typer

from onward.cli.common import Json, print_note, print_result
from onward.logs.formatting import format_amount, format_facts


def doctor(as_json: Json = False) -> None:
    """Check that Onward works on this machine, and print what a bug report needs.

    Shows the library versions, the devices, and the speed of a large matrix product. It also trains a small
    model twice, kills and resumes one of the two runs, and checks that both end with the same bits. This
    takes about a minute, uses no network, and leaves no files behind.

    The exit code is 0 if the two runs are identical, and 1 if they aren't.

    \b
    Example:
      onward doctor
    """
    from onward.tools.doctor.kill_test import kill_test
    from onward.tools.doctor.machine import describe_machine

    print_note("Training a small model, killing it, and resuming it. This takes about a minute.")
    resume = kill_test()  # It comes first, because a TPU serves one process at a time.
    print_result(describe_machine() | {"kill_test": resume}, _format_report, as_json)
    raise typer.Exit(0 if resume["same_bits"] else 1)


def _format_report(report: dict[str, Any]) -> str:
    devices = Counter(map(_name_device, report["devices"]))
    speeds = [
        f"{format_amount(flops, 'FLOP/s')} in {dtype}" for dtype, flops in report["matmul_flops"].items()
    ]
    memory = format_amount(report["memory"], "B")
    facts = {
        "system": report["system"],
        "processor": f"{report['processor']}, {report['cores']} cores, {memory}",
        "versions": "\n".join(f"{name} {version}" for name, version in report["versions"].items()),
        "variables": "\n".join(f"{name}={value}" for name, value in report["variables"].items()),
        "devices": "\n".join(f"{count} x {name}" for name, count in devices.items()),
        "matrix product": ", ".join(speeds),
        "kill test": _describe_kill_test(report["kill_test"]),
        "notice": "\n".join(report["notices"]),
    }
    return format_facts({name: text for name, text in facts.items() if text})


def _name_device(device: dict[str, Any]) -> str:
    memory = f", of which JAX may use {format_amount(device['memory'], 'B')}" if device["memory"] else ""
    return f"{device['kind']}{memory}"


def _describe_kill_test(result: dict[str, Any]) -> str:
    if "error" in result:
        return f"FAILED. {result['error']}"
    story = (
        f"A run that was killed at step {result['killed_at']} and resumed from step {result['resumed_from']}"
    )
    if result["same_bits"]:
        return f"Passed. {story} ended with the same bits."
    return f"FAILED. {story} ended with other bits than its twin. Please report this output as a bug."
