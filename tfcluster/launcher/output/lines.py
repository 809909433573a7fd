"""Cuts a task's raw output into lines that are fit for a console that tasks share."""

import re

LONGEST_LINE = 1 << 16
UNFINISHED_LINE_TIMEOUT = 1.0
"""How long an unfinished line is held back, and how often a progress bar is shown."""

_HARMLESS = re.compile(
    r"^(?:WARNING: All log messages before absl::InitializeLog\(\) is called are written to STDERR"
    r"|To enable the following instructions: .* rebuild TensorFlow .*"
    r"|(?:[IWE]\d{4} \d\d:|\d{4}-\d\d-\d\d \d\d:).{0,160}\] (?:"
    r"oneDNN custom operations are on"
    r"|This TensorFlow binary is optimized to use available CPU instructions"
    r"|Could not find cuda drivers on your machine"
    r"|failed call to cuInit: .*(?:\(303\)|CUDA_ERROR_NO_DEVICE)"
    r"|Unable to register cu\w+ factory"
    r"|computation placer already registered"
    r"|TF-TRT Warning: Could not find TensorRT"
    r"|Profiler session (?:initializing|started|collecting data|tear down)"
    r"|Collecting XSpace to repository: ram://tfcluster-"
    r"|GPU trace was not collected"
    r"|Client requested cancellation for RunStep|Cancellation requested for RunGraph"
    r"|bell/\w+: Skipping cancelled dequeue"
    r"|Local rendezvous is aborting with status: ABORTED: Stopping remaining executors.*"
    r"(?:\n=== Source Location Trace.*(?:\n\S+:\d+$)*(?:\n$(?=\n))?)?"
    # What the gRPC of older TensorFlows makes of our empty grpc_proxy, before it uses no proxy.
    r"| *bad uri\.scheme: ''$| +\^ here$| *cannot parse value of 'http_proxy' env var$"
    r"|Started server with target"
    r"|Initialize GrpcChannelCache for job"
    r"|Creating a?sync eager service context"
    r"|MLIR V1 optimization pass is not enabled"
    r"|SessionOptions: .*(?:\n *(?:\w+ \{|\}|\w+: \S+)$)*(?:\n$(?=\n))?"
    r"|Scanning workers for devices"
    r"|Initializing CoordinationService"
    r"|Coordination agent has successfully connected"
    r"|\S+ has connected to coordination service"
    r"|Waiting for \d+/\d+ tasks to connect"
    r"|Example stragglers:(?:\n/job:\S+$)*"
    r"|Barrier\(WaitForAllTasks\S+ has passed with status: OK"
    r"|Memory patch applied"
    r"|Ignoring error status when releasing multi-device function handle"
    r"|Local rendezvous is aborting with status: (?:ABORTED: Cleanup|OUT_OF_RANGE: End of seq)"
    r").*(?:\n=== Source Location Trace: ===.*\n(?:\S+:\d+\n)*)?)\n",
    re.MULTILINE,
)
# Whatever moves the cursor would write over another task's line. Colours may stay.
_CURSOR = re.compile(r"\x1b\[[0-?]*[ -/]*[@-ln-~]|\x1b(?![\[])|[\x00-\x08\x0b\x0c\x0e-\x1a]")
_COLOUR = re.compile(r"\x1b\[[0-?]*m")
_OVERWRITTEN = re.compile(rb"(?m)^[^\n]*\r")
_LINE_END = re.compile(rb"\r+\n")


def clean(text: str, keep_colours: bool = False) -> str:
    """Takes whole lines. Drops TensorFlow's harmless start-up lines, and control characters."""
    if "] " in text or "WARNING: All" in text or "To enable the" in text:
        text = _HARMLESS.sub("", text)
    text = _CURSOR.sub("", text)
    return text if keep_colours else _COLOUR.sub("", text)


def readable_lines(output: str) -> list[str]:
    lines = (line.rstrip("\r").rpartition("\r")[2] for line in clean(output + "\n").split("\n"))
    return [line.rstrip() for line in lines if line.strip()]


class LineBuffer:
    """Holds at most one line's start, however long the line is."""

    def __init__(self) -> None:
        self._held = b""
        self._cut = False
        self._shown = False

    @property
    def has_unshown(self) -> bool:
        return bool(self._held) and not self._shown

    @property
    def is_progress_bar(self) -> bool:
        return b"\r" in self._held

    def feed(self, data: bytes) -> str:
        """Returns the lines that are now complete."""
        lines = b""
        first, newline, rest = data.partition(b"\n")
        self._hold(first)
        if newline:
            lines = b"" if self._shown else self._line()
            self._held, self._cut, self._shown = b"", False, False
            whole, newline, rest = rest.rpartition(b"\n")
            whole += newline
            if b"\r" in whole:
                whole = _OVERWRITTEN.sub(b"", _LINE_END.sub(b"\n", whole))
            lines += whole
            self._hold(rest)
        return lines.decode(errors="replace")

    def flush(self) -> str:
        """Returns the unfinished line as it stands, unless that has been shown."""
        if not self.has_unshown:
            return ""
        self._shown = True
        return self._line().decode(errors="replace")

    def _hold(self, piece: bytes) -> None:
        if not piece:
            return
        if self._shown and piece.strip(b"\r"):
            if self._cut and b"\r" not in piece:
                return  # more of a line that was cut anyway
            bar = self.is_progress_bar
            self._held, self._cut, self._shown = b"\r" * bar, False, False
        held = self._held + piece
        # Only the last state of a progress bar counts. A \r at the very end has erased nothing yet.
        state = held.rstrip(b"\r")
        if (start := state.rfind(b"\r")) >= 0:
            self._cut, state = False, state[start:]
        self._cut = self._cut or len(state) > LONGEST_LINE
        self._held = state[:LONGEST_LINE] + (b"\r" if held.endswith(b"\r") else b"")

    def _line(self) -> bytes:
        cut = b" [cut: the whole line is in the log]" if self._cut else b""
        return self._held.strip(b"\r") + cut + b"\n"
