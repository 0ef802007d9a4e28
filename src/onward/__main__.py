"""`onward`, and `python -m onward`."""

import sys

from onward.cpu.allocator import restart_with_huge_pages


def main() -> None:
    """Runs the command line, in a process with huge pages if the command trains."""
    if len(sys.argv) > 1 and sys.argv[1] in ("train", "resume", "profile", "sweep"):
        restart_with_huge_pages()  # This comes first, because a restart would repeat the imports.
    from onward.cli import app

    app.main()


if __name__ == "__main__":
    main()
