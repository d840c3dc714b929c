"""What a receiver that people read is told: one page or ticket, to which later alerts are added.

Routes and silences give each receiver its own share of an incident, so each has its own threads.
"""

from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from calmon.alerts.incidents import highest_urgency, most_urgent_first, subject_of, urgency_of
from calmon.schemas.alerts import Alert, Notification
from calmon.storage.alerts import Thread


class ThreadUpdate:
    """Works out one receiver's threads and messages after an evaluation. It stores and sends nothing."""

    def __init__(
        self,
        before: Mapping[str, Alert],
        firing: Mapping[str, Alert],
        resolved: Mapping[str, Alert],
        repeat_seconds: Mapping[str, float],
        now: float,
    ) -> None:
        """All are by key. `repeat_seconds` has the firing alerts that are routed to the receiver and not silenced."""
        self._known = {**before, **firing}
        self._firing = firing
        self._resolved = resolved
        self._repeat_seconds = repeat_seconds
        self._now = now
        self.threads: list[Thread] = []
        """Those that are open afterwards."""
        self.messages: list[Notification] = []

    def run(self, threads: Sequence[Thread], is_waiting: Callable[[Alert], bool]) -> None:
        """Carry `threads` forward. `is_waiting` says whether a message about an alert is still in the outbox."""
        # Pages go first, so that tickets know whether there is still a page to join.
        pages = [thread for thread in threads if self._severity(thread) == "page"]
        tickets = [thread for thread in threads if self._severity(thread) != "page"]
        open_pages, ended_pages = self._without_ended(self._with_newcomers("page", pages))
        everything = self._with_newcomers("ticket", [*tickets, *open_pages])
        still_open, ended_tickets = self._without_ended(everything)

        # What opens is sent before what ends, so that a receiver never shows all clear in between.
        old = {thread.id: thread for thread in threads}
        for thread in still_open:
            self.threads.append(self._tell(thread, old.get(thread.id), is_waiting))
        for thread in [*ended_pages, *ended_tickets]:
            lead = self._members(thread)[0]
            self._send(thread, self._resolved.get(lead.key) or replace(lead, state="resolved"))

    def _members(self, thread: Thread) -> list[Alert]:
        return most_urgent_first(self._known[key] for key in thread.members)

    def _severity(self, thread: Thread) -> str:
        return self._members(thread)[0].severity

    def _with_newcomers(self, severity: str, threads: Sequence[Thread]) -> list[Thread]:
        """Give each alert of this severity a thread: one that covers it, or else a new one."""
        by_id = {thread.id: thread for thread in threads}
        taken = {key for thread in threads for key in thread.members}
        for alert in most_urgent_first(self._firing[key] for key in self._repeat_seconds if key not in taken):
            if alert.severity != severity:
                continue
            covering = (thread for thread in by_id.values() if self._covers(thread, alert))
            thread = next(covering, Thread(alert.incident, (), self._now))
            by_id[thread.id] = replace(thread, members=(*thread.members, alert.key))
        return list(by_id.values())

    def _covers(self, thread: Thread, alert: Alert) -> bool:
        members = self._members(thread)
        return subject_of(members[0]) == subject_of(alert) and highest_urgency(members) >= urgency_of(alert)

    def _without_ended(self, threads: Sequence[Thread]) -> tuple[list[Thread], list[Thread]]:
        """Those that go on, with their firing members only, and those that ended. No ticket keeps a page open."""
        going_on = []
        ended = []
        for thread in threads:
            members = tuple(key for key in thread.members if key in self._firing)
            if any(self._firing[key].severity == self._severity(thread) for key in members):
                going_on.append(replace(thread, members=members))
            else:
                ended.append(thread)
        return going_on, ended

    def _tell(self, thread: Thread, old: Thread | None, is_waiting: Callable[[Alert], bool]) -> Thread:
        """Send an open thread's first message, an update or a repeat, if one is due."""
        members = self._members(thread)
        lead = members[0]
        if old is None:
            self._send(thread, lead)
        elif added := [alert for alert in members if alert.key not in old.members]:
            self._send(thread, lead, added)
        elif (repeated := self._to_repeat(thread, members)) and not any(map(is_waiting, members)):
            self._send(thread, repeated)
            return replace(thread, told_at=self._now)
        return thread

    def _to_repeat(self, thread: Thread, members: Sequence[Alert]) -> Alert | None:
        """The alert to head a repeat, if one is due. A ticket does not make a page come again."""
        audible = [a for a in members if a.key in self._repeat_seconds and a.severity == members[0].severity]
        is_due = any(self._now - thread.told_at >= self._repeat_seconds[alert.key] for alert in audible)
        return audible[0] if is_due else None

    def _send(self, thread: Thread, lead: Alert, added: Sequence[Alert] = ()) -> None:
        others = most_urgent_first(
            alert for key, alert in self._firing.items() if key != lead.key and subject_of(alert) == subject_of(lead)
        )
        self.messages.append(replace(Notification.of(lead), thread_id=thread.id, added=list(added), others=others))
