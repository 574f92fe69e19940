"""The processes of one instance, which are several if it has workers."""

import signal

import psutil

from harness.servers import Service


def workers_of(instance: Service) -> list[psutil.Process]:
    """Return the instance's first process and its forks, but not its standby."""
    first = psutil.Process(instance.process.pid)
    return [first, *(each for each in first.children() if each.exe() == first.exe())]


def strike(instance: Service, number: signal.Signals) -> None:
    """Signal an instance as a container engine would: only a stop is left to its first process."""
    processes = workers_of(instance)
    for process in processes[:1] if number == signal.SIGTERM else reversed(processes):
        process.send_signal(number)
