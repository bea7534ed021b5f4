"""The supervisors and compilers of one process: the daemon, or `tuner tune`."""

import socket
from collections.abc import Collection, Sequence
from typing import Self

import psutil

from tuner.core.settings import Settings
from tuner.core.target import Device
from tuner.daemon.compilers import Compilers
from tuner.daemon.delivery import Delivery
from tuner.daemon.reach import Reach
from tuner.daemon.supervisor import Shared, Supervisor
from tuner.db import Store
from tuner.db.queue import Job, State


class Crew:
    """Its owner calls `dispatch` often and `renew` every few seconds.

    With `only`, it takes just those jobs, and does not wait for idle devices.
    """

    def __init__(
        self,
        store: Store,
        settings: Settings,
        devices: Sequence[Device],
        only: Collection[str] | None = None,
    ) -> None:
        compilers = Compilers(settings, store.home.folder("cache"))
        delivery = Delivery(store, compilers)
        self.shared = Shared(
            store, settings, Reach(devices), compilers, delivery, only is None, only
        )
        share = compilers.size / len(devices)
        self.supervisors = [Supervisor(device, self.shared, share) for device in devices]

    def dispatch(self) -> None:
        for supervisor in self.supervisors:
            supervisor.dispatch()

    def renew(self) -> None:
        held = [job for supervisor in self.supervisors for job in supervisor.jobs]
        renew_leases(self.shared.store, held)

    def reconsider(self) -> None:
        """Forget the declined jobs that have ended, or that could now be done here."""
        shared = self.shared
        if declined := shared.declined.copy():
            jobs = shared.store.queue.find(declined).values()
            kept = {job.key for job in jobs if job.state.is_open and shared.reach.obstacle(job.key)}
            shared.declined.difference_update(declined - kept)

    def rest(self) -> bool:
        """Stop the workers that have nothing to do. True if none is left."""
        resting = [supervisor.rest() for supervisor in self.supervisors]
        return all(resting) and self.shared.compilers.rest()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Running jobs go back to the queue, with their trials."""
        for supervisor in self.supervisors:
            supervisor.interrupt()
        self.shared.compilers.close()
        for supervisor in self.supervisors:
            supervisor.join()


def renew_leases(store: Store, held: Collection[Job]) -> None:
    """Keep our leases, and free those of this host's dead processes before they lapse."""
    if not (running := store.queue.in_state(State.RUNNING)):
        return
    store.queue.renew(held)
    # Hosts that share a database may share a name too, and do not see each other's processes.
    if not store.database.is_shared:
        for job in running:
            if _holder_is_dead(job.lease or ""):
                store.queue.put_back(job)


def _holder_is_dead(lease: str) -> bool:
    host, pid, _ = lease.rsplit(":", 2)
    try:
        return host == socket.gethostname() and psutil.Process(int(pid)).status() == "zombie"
    except psutil.NoSuchProcess:
        return True
