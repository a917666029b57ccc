"""Runs the dpads commands from a checkout: `python cli.py --help`."""

from dpads.commands import main

if __name__ == "__main__":
    main()
