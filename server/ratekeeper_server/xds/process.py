"""Runs the xDS client beside the service, and hands the rules over in a private folder.

The client has a process of its own, since grpcio must not be running in one that forks workers.
The workers then reload that folder as they would any other.
"""

import logging
import multiprocessing
import os
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ratekeeper_server.rules.files.sources import Sources
from ratekeeper_server.settings import XdsSettings, scratch_folder
from ratekeeper_server.xds.status import Status

log = logging.getLogger(__name__)


@contextmanager
def rules_by_xds(settings: XdsSettings, sources: Sources) -> Iterator[Sources]:
    """Start to follow a control plane, and give the sources in which its rules will appear."""
    with tempfile.TemporaryDirectory(prefix="ratekeeper-", dir=scratch_folder()) as folder:
        own = replace(Sources([Path(folder)]), merge_domains=sources.merge_domains, is_by_xds=True)
        Status(settings.address).write(Path(folder))
        client = multiprocessing.get_context("fork").Process(target=_run, args=(settings, own))
        client.start()
        is_wanted = True

        def watch() -> None:
            client.join()
            if is_wanted:
                log.error("the xDS client has ended, so the rules would go stale; stopping")
                os.kill(os.getpid(), signal.SIGTERM)

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield own
        finally:
            is_wanted = False
            client.kill()
            watcher.join()


def _run(settings: XdsSettings, sources: Sources) -> None:
    from ratekeeper_server.xds.stream import Stream  # Only this process may start grpcio.

    service, [folder] = multiprocessing.parent_process(), sources.paths
    assert service
    for number in signal.SIGINT, signal.SIGTERM:  # The service ends us when it has drained.
        signal.signal(number, signal.SIG_IGN)

    def end_with_the_service() -> None:
        service.join()
        os._exit(0)

    def on_change(status: Status, has_new_rules: bool) -> None:
        status.write(folder)
        if has_new_rules and service.pid:
            os.kill(service.pid, signal.SIGHUP)  # All workers then reload at the same moment.

    threading.Thread(target=end_with_the_service, daemon=True).start()
    Stream(settings, sources, on_change).follow()
