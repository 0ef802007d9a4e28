"""`onward`, and `python -m onward`."""

import sys

from onward.cpu.allocator import restart_with_huge_pages


def main() -> None:
    if sys.argv[1:2] in (["train"], ["resume"], ["profile"], ["sweep"]):
        restart_with_huge_pages()  # Before the imports that it would repeat.
    from onward.cli import app

    app.main()


if __name__ == "__main__":
    main()
