"""The one writer. `State.apply` takes an event and the time, and nothing else changes the node."""

from collections.abc import Iterable, Mapping
from typing import assert_never

from msgspec.structs import replace

from nomad_gpu.gpu import best_set
from nomad_gpu.gpu.model import LoggedXid, NvmlEvent
from nomad_gpu.health import cordons, nvlinks, reasons
from nomad_gpu.health.cordons import CordonRecord
from nomad_gpu.health.reasons import Reason
from nomad_gpu.isolation import exec_nodes
from nomad_gpu.node import events, listing_health
from nomad_gpu.node.driver_state import DriverState
from nomad_gpu.node.events import Event
from nomad_gpu.node.measurements import Measurements
from nomad_gpu.node.snapshot import Confinement, DriverLimits, Snapshot
from nomad_gpu.node.stored import StoredState
from nomad_gpu.node.wanted import WantedListings
from nomad_gpu.nvml.protocol import Quarantined, Report, Unavailable
from nomad_gpu.pool import outdated_jobs
from nomad_gpu.pool.listings import Kind, ListingKey
from nomad_gpu.pool.on_demand import OnDemand
from nomad_gpu.pool.pool import Pool, PoolView
from nomad_gpu.pool.slots import Chooser
from nomad_gpu.settings import Settings
from nomad_gpu.tasks import problems
from nomad_gpu.tasks.reader import ClientState


class State:
    """`snapshot` and `measurements` are frozen, and are replaced when an event changes them."""

    def __init__(
        self, settings: Settings, stored: StoredState, holders_unknown: Reason, now: float
    ) -> None:
        self._settings = settings
        self._driver = DriverState(settings, stored)
        on_demand = OnDemand(stored.shares, offering=settings.memory_on_demand)
        self._pool = Pool(stored.ledger, stored.slots, on_demand, settings.ignored_gpu_ids)
        self._wanted = WantedListings(settings, stored)
        self._release = stored.release
        self._cordons = stored.cordons
        self._kernel_log_position = stored.kernel_log_position
        self._kernel_log_problem: str | None = None
        self._holders_unknown: Reason | None = holders_unknown
        self._state_db_incomplete = False  # the file lacked the caller of the latest Reserve
        self._client_state = ClientState(())
        self._last_read: tuple[ClientState | Reason, PoolView] | None = None  # and what it led to
        self._announced = False
        self._lacks_uvm = False
        self._cdi_problems: dict[str, Reason] = {}
        self._grants_problem: Reason | None = None
        self._confinement: Confinement | None = None
        self._driver_limits: DriverLimits | None = None
        self._sample_period = 1.0
        self._refreshes = 0
        self._worker = events.WorkerChanged(restarts=0, avoids_processes=False)
        self._want_listings(now)
        self.measurements = Measurements()
        self.snapshot = self._take_snapshot(now)

    def apply(self, event: Event, now: float) -> None:
        """`now` is in seconds, on the monotonic clock."""
        if not self._change(event, now):
            return
        driver = self._driver
        self.measurements = replace(
            self.measurements, samples=driver.samples, process_samples=driver.process_samples
        )
        driver.follow_use(self._pool.view, now)
        if (snapshot := self._take_snapshot(now)) != self.snapshot:
            self.snapshot = snapshot

    def _change(self, event: Event, now: float) -> bool:  # noqa: C901
        """Says whether the snapshot may differ now. A storm of harmless Xids must cost little."""
        match event:
            case NvmlEvent():
                return self._receive(event, now)
            case events.XidLogged():
                return self._receive_logged(event, now)
            case events.MemoryMeasured(usage, limits_problem):
                self.measurements = replace(
                    self.measurements, memory_usage=usage, limits_problem=limits_problem
                )
                return False
            case Report():
                self._report(event, now)
            case events.StateDbRead():
                return self._observe_holds(event, now)
            case events.TimePassed():
                self._driver.expire(now)
            case Quarantined(error):
                if error.uuid:  # otherwise the next report shows which GPU it is
                    self._driver.unreadable(error.uuid, error)
            case Unavailable(reason) | events.DriverClosed(reason):
                self._driver.stop_reading(reason)
                self._announce(now)
            case events.DriverReopening():
                self._driver.stop_reading(None)
            case events.DiscoveryTimedOut():
                self._announce(now)
            case events.WorkerChanged():
                self._worker = event
            case events.KernelLogFailed(problem):
                self._kernel_log_problem = problem
            case events.UvmChecked(missing):
                self._lacks_uvm = missing
            case events.CdiChecked(cdi_problems):
                self._cdi_problems = dict(cdi_problems)
            case events.GrantsWritten(grants_problem):
                self._grants_problem = grants_problem
            case events.ConfinementChanged(confinement):
                self._confinement = confinement
            case events.DriverLimitsChecked(limits):
                self._driver_limits = limits
            case events.StatsRequested(period):
                self._sample_period = period
            case events.RefreshRequested():
                self._refreshes += 1
            case events.SlotsRequested(device_ids):
                self._assign_slots(device_ids, now)
            case events.SlotsRestored(gpus):
                self._pool.restore_slots(gpus, now)
            case events.Reserved(device_ids):
                self._pool.reserve(device_ids)
            case events.ShareServed(callers, uuid):
                self._pool.serve_share(callers, uuid, now)
            case events.ReserveRefused(device_ids):
                self._pool.refuse(device_ids, now)
            case events.ReleaseChanged(release):
                self._release = release
            case events.HealthReset():
                self._reset_health(event, now)
            case events.AllocationForgotten(alloc_id):
                self._pool.forget(alloc_id, now)
            case events.Cordoned(uuid, text):
                self._cordon(uuid, text)
            case events.Uncordoned(uuid):
                lifted = {uuid, *(listed.device.uuid for listed in self._pool.view.on(uuid))}
                self._cordons = {k: v for k, v in self._cordons.items() if k not in lifted}
            case _:
                assert_never(event)
        return True

    def _report(self, report: Report, now: float) -> None:
        if report.scan:
            self._driver.scan(report.scan, self._pool.view.possibly_held)
            self._want_listings(now)
            self._count_xids()  # a scan can give a UUID to a GPU that has had some
        self._driver.report(report, now)
        if report.refresh > self.measurements.refreshed:
            self.measurements = replace(self.measurements, refreshed=report.refresh)
        if self._driver.view.scanned and not report.pending:
            self._announce(now)

    def _receive(self, report: NvmlEvent | LoggedXid, now: float, *, missed: bool = False) -> bool:
        changed = self._driver.receive(report, now, missed=missed)
        self._count_xids()
        return changed

    def _receive_logged(self, event: events.XidLogged, now: float) -> bool:
        if event.sequence <= self._kernel_log_position:
            return False
        self._kernel_log_position = event.sequence
        return self._receive(event.xid, now, missed=event.before_start or self._release.active)

    def _count_xids(self) -> None:
        self.measurements = replace(self.measurements, xid_counts=self._driver.trackers.xid_counts)

    def _observe_holds(self, read: events.StateDbRead, now: float) -> bool:
        result = read.result
        if self._last_read == (result, self._pool.view) and not (
            read.reserving or self._pool.is_changing
        ):
            return False
        if not isinstance(result, Reason):
            # Nomad stores an allocation before it calls Reserve, so each call tests the file.
            if read.reserving:
                self._state_db_incomplete = not read.reserving <= {h.id for h in result.holds}
            if self._state_db_incomplete:
                result = problems.STATE_DB_INCOMPLETE
        if isinstance(result, Reason):
            self._holders_unknown, self._client_state = result, ClientState(())
            if result == problems.NO_STATE_DB:
                self._pool.assume_new_agent()
            self._pool.observe(None, read.began_at, now)
        else:
            was_unknown = self._holders_unknown
            self._holders_unknown, self._client_state = None, result
            if result.rejoining:
                self._pool.rejoin()
            self._pool.observe(result.holds, read.began_at, now)
            if was_unknown:
                self._want_listings(now)
        self._last_read = read.result, self._pool.view
        return True

    def _announce(self, now: float) -> None:
        if not self._announced:
            self._announced = True
            self._pool.announce(now)

    def _assign_slots(self, device_ids: tuple[str, ...], now: float) -> None:
        snapshot = self.snapshot
        slots = [listed for listed in snapshot.pool.listed if listed.kind is Kind.SLOT]
        healthy = {slot.device.uuid for slot in slots if slot.key not in snapshot.unhealthy}
        self._pool.assign_slots(device_ids, healthy, self._chooser(snapshot.degraded), now)

    def _plan_shares(self, given: Mapping[ListingKey, list[Reason]], now: float) -> None:
        unhealthy, degraded = listing_health.split(given)
        usable = {
            listed.key: unhealthy.get(listed.key, ())
            for listed in self._pool.view.listed
            if not listing_health.is_exclusive(listed.device, self.measurements)
        }
        self._pool.plan_shares(usable, self._chooser(degraded), now)

    def _chooser(self, degraded: Iterable[ListingKey]) -> Chooser:
        def choose(uuids: list[str], count: int) -> list[str]:
            gpus = {gpu.uuid: gpu for gpu in self._driver.inventory.gpus}
            free = [nvlinks.as_now(gpus[uuid], self._driver.view.live) for uuid in uuids]
            best = best_set.best_set(free, count, {key.uuid for key in degraded})
            return [gpu.uuid for gpu in best]

        return choose

    def _reset_health(self, event: events.HealthReset, now: float) -> None:
        for listed in event.devices:
            self._driver.reset_health(listed.device)
        self._pool.assume_drained([listed.key for listed in event.devices], now)
        if event.whole_node:
            self._pool.trust_slots()
            self._driver.forget_dead_links()
            self._want_listings(now)

    def _cordon(self, uuid: str, text: str) -> None:
        pool = self._pool.view
        if earlier := self._cordons.get(uuid):
            exempt = earlier.exempt
        else:
            holders = (
                h for listed in pool.on(uuid) for h in pool.bookings[listed.key].holders or ()
            )
            exempt = tuple(holder.alloc_id for holder in holders)
        self._cordons = self._cordons | {uuid: CordonRecord(text, exempt)}

    def _want_listings(self, now: float) -> None:
        inventory, holders_known = self._driver.inventory, not self._holders_unknown
        self._wanted.update(inventory, self._driver.view, holders_known=holders_known)
        self._pool.want(self._wanted.listings, inventory, now)

    def _take_snapshot(self, now: float) -> Snapshot:
        settings, driver, pool = self._settings, self._driver, self._pool.view
        evidence, given = {}, {}
        live = driver.view.live.values() if driver.view.scanned else ()
        wrong_exec_nodes = exec_nodes.wrong_nodes(self._client_state.tasks, live)
        for listed in pool.listed:
            key = listed.key
            evidence[key] = listing_health.gather(
                listed,
                driver.faults_of(listed.device),
                settings,
                self.measurements,
                lacks_uvm=self._lacks_uvm,
                cdi_problem=self._cdi_problems.get(key.uuid),
                wrong_exec_nodes=wrong_exec_nodes.get(key.uuid),
                slots_trusted=pool.slots_trusted,
                grants_problem=self._grants_problem,
            )
            booking = pool.bookings[key].reasons + cordons.reasons_for(self._cordons, listed.device)
            given[key] = listing_health.reasons_for(
                evidence[key], booking, driver.view.problem, settings
            )
        if self._pool.has_share_groups:  # here, because it takes the GPUs' health
            self._plan_shares(given, now)
            pool = self._pool.view
        for key in filter(pool.serves_shares, given):
            given[key].append(reasons.BY_THE_GIB)
        unhealthy, degraded = listing_health.split(given)
        stored = StoredState(
            release=self._release,
            inventory=driver.inventory,
            faults=driver.trackers.histories,
            kernel_log_position=self._kernel_log_position,
            ledger=pool.ledger,
            slots=pool.slots,
            shares=pool.on_demand.stored,
            cordons=self._cordons,
        )
        return Snapshot(
            settings=settings,
            stored=stored,
            driver=driver.view,
            pool=pool,
            evidence=evidence,
            unhealthy=unhealthy,
            degraded=degraded,
            holders_unknown=self._holders_unknown,
            tasks=self._client_state.tasks,
            cgroups=self._client_state.cgroups,
            outdated_jobs=outdated_jobs.find(
                self._client_state.tasks, pool.holds or (), self._wanted.listings
            ),
            confinement=self._confinement,
            driver_limits=self._driver_limits,
            announced=self._announced,
            grants_problem=self._grants_problem,
            kernel_log_problem=self._kernel_log_problem,
            sample_period=self._sample_period,
            refreshes=self._refreshes,
            worker_restarts=self._worker.restarts,
            worker_avoids_processes=self._worker.avoids_processes,
        )
