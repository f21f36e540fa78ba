"""A subprocess that checks very long strings.

One regular expression pass over a megabyte holds the GIL for about 0.1 s, which would delay every short request in the
worker. The processes exchange JSON Lines over standard input and output. The subprocess exits at the end of its input.
"""

import json
import logging
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter

from promptweir.core.errors import CheckError, InputTooLargeError
from promptweir.core.messages import Part
from promptweir.core.settings import Settings
from promptweir.core.verdict import Action, Category, Evidence, Unchecked, Verdict
from promptweir.screen.guard import Guard

log = logging.getLogger("promptweir")


class CheckSubprocess:
    """Starts on first use, and restarts after it exits. Checks are serialized by a lock."""

    def __init__(self, guard: Guard) -> None:
        # The worker applies these fields before it sends the parts.
        applied_fields = dict.fromkeys(("trusted_roles", "allowlist", "api_key"), True)
        excluded_fields: Any = {"serve": True, "review": True, "policies": {"__all__": applied_fields}} | applied_fields
        settings = guard.settings.model_dump(mode="json", exclude=excluded_fields, exclude_unset=True)
        self._settings, self._model_version = settings | {"model": str(guard.model.directory)}, guard.model_version
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._is_usable = True

    def check_parts(self, parts: list[Part], policy_name: str) -> Verdict | None:
        """Return None if the subprocess cannot load the worker's model, as when its directory was replaced."""
        with self._lock:
            if self._is_usable and (self._process is None or self._process.poll() is not None):
                self._start_process()
            if not self._is_usable:
                return None
            part_fields = [
                [part.is_tool_result, part.text, part.role, part.message, part.path, (), part.kind] for part in parts
            ]
            response = self._send_request([policy_name, part_fields])
        if response is None:
            raise CheckError("The subprocess that checks long texts exited.")
        if response["error"]:
            raise (InputTooLargeError if response["too_large"] else CheckError)(response["error"])
        return replace(_parse_verdict(response), parts=tuple(parts), policy=policy_name)

    def _start_process(self) -> None:
        self._stop_process()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        if self._send_request(self._settings) != self._model_version:
            log.warning(
                "Model %s failed to load in the subprocess; long checks will delay short ones.", self._model_version
            )
            self.close()

    def _send_request(self, request: object) -> Any:
        assert self._process and self._process.stdin and self._process.stdout
        try:
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
            return json.loads(self._process.stdout.readline())
        except (OSError, ValueError):
            self._stop_process()
            return None

    def _stop_process(self) -> None:
        if self._process:
            with suppress(OSError), self._process:
                self._process.kill()

    def close(self) -> None:
        self._is_usable = False
        self._stop_process()


def _parse_part(is_tool_result: bool, *fields: Any) -> Part:
    part = Part(*fields)
    part.is_tool_result = is_tool_result
    return part


def _parse_verdict(fields: dict[str, Any]) -> Verdict:
    return Verdict(
        action=Action(fields["action"]),
        score=fields["score"],
        scores=fields["scores"],
        category=fields["category"] and Category(fields["category"]),
        evidence=TypeAdapter(tuple[Evidence, ...]).validate_python(fields["evidence"]),
        unchecked=tuple(Unchecked(**part) for part in fields["unchecked"]),
        model_version=fields["model_version"],
    )


def main() -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):  # the worker may still be finishing its requests
        signal.signal(signal_number, signal.SIG_IGN)
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    guard = Guard(settings=Settings.model_validate_json(sys.stdin.readline()), trusted_roles=())
    print(json.dumps(guard.model_version), flush=True)
    for line in sys.stdin:
        policy_name, part_fields = json.loads(line)
        try:
            response = guard.check([_parse_part(*fields) for fields in part_fields], policy=policy_name).to_dict()
        except CheckError as error:
            response = {"error": str(error), "too_large": isinstance(error, InputTooLargeError)}
        print(json.dumps(response), flush=True)


if __name__ == "__main__":
    main()
