"""The `unscathed` command. Each command imports what it needs when it runs, which keeps `--help` quick."""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter

from unscathed import __version__
from unscathed.cli import compare, export, info, predict, protect, repair, report, scan, study, sweep, train
from unscathed.cli.terminal import say, talking
from unscathed.support.devices import naming_out_of_memory
from unscathed.support.errors import InputError

BAD_INPUT, FAILED, INTERRUPTED = 2, 1, 130
_GO_ON = "What was finished is kept. Run the same command again to go on."

app = App(
    name="unscathed",
    help="Measure, explain and improve how spiking and low-precision neural networks survive hardware faults.",
    version=__version__,
    help_format="plaintext",
    default_parameter=Parameter(negative=()),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
for place, module in enumerate((compare, train, predict, sweep, scan, protect, repair, export, study, report, info)):
    app.command(getattr(module, module.__name__.rpartition(".")[2]), sort_key=place)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    try:
        with talking(), naming_out_of_memory():
            app(arguments, exit_on_error=False, print_error=False)
    except (InputError, CycloptsError) as error:
        say(f"Error: {error}")
        return BAD_INPUT
    except (
        FileNotFoundError,
        FileExistsError,
        PermissionError,
        IsADirectoryError,
        NotADirectoryError,
    ) as error:
        say(f"Error: {error.strerror}: {error.filename2 or error.filename}. Check the path.")
        return BAD_INPUT
    except BrokenPipeError:
        return FAILED
    except (OSError, MemoryError) as error:
        say(f"Error: {str(error) or 'out of memory'}. {_GO_ON}")
        return FAILED
    except KeyboardInterrupt:
        say(f"Stopped. {_GO_ON}")
        return INTERRUPTED
    return 0


def run() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # A label that the terminal cannot show is spelled out rather than fatal.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Exit handlers run last to first, so this one runs after those of the libraries that the command loads.
    atexit.register(_leave_if_interrupted, interrupted := threading.Event())
    status = main()
    if status == INTERRUPTED:
        interrupted.set()
        # A thread may still be deep in a kernel, and an orderly exit would wait for it. Tidying up gets a second.
        deadline = threading.Timer(1, _leave_if_interrupted, [interrupted])
        deadline.daemon = True
        deadline.start()
    sys.exit(status)


def _leave_if_interrupted(interrupted: threading.Event) -> None:
    if interrupted.is_set():
        os._exit(INTERRUPTED)
