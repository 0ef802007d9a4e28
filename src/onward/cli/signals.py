"""Ends the process promptly on a signal, even while its main thread is deep inside the compiler."""

import contextlib
import os
import signal
import threading

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def watch() -> None:
    """Outside the loop nothing is unsaved, so a signal exits at once. Inside it, a second Ctrl-C does.

    Python runs a handler only between the main thread's bytecodes, but writes the signal's number to the
    wake-up pipe immediately, where another thread can read it.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in _SIGNALS:
        signal.signal(number, _leave)
    os.register_at_fork(after_in_child=_forget)
    threading.Thread(target=_listen, args=(reader,), name="onward-signals", daemon=True).start()


def _listen(reader: int) -> None:
    pressed = False
    while True:
        number = os.read(reader, 1)[0]
        if number in _SIGNALS and (
            signal.getsignal(number) is _leave or (pressed and number == signal.SIGINT)
        ):
            _leave(number, None)
        pressed = pressed or number == signal.SIGINT


def _leave(number: int, frame: object) -> None:
    with contextlib.suppress(OSError):
        show_cursor = "\x1b[?25h\n" if os.isatty(2) else ""
        os.write(
            2, f"{show_cursor}Stopped by {signal.Signals(number).name}. Nothing more was saved.\n".encode()
        )
    os._exit(128 + number)


def _forget() -> None:
    # A forked worker's signals are its own, and must not reach the parent's pipe.
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
