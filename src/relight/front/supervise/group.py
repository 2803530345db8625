"""The ranks of one engine, standby or keeper. They start, answer and are lost as one."""

import dataclasses
import time

from msgspec.structs import replace

from relight.core.link import MAX_UNREAD_REPORTS, wait_for_any
from relight.core.messages import START_TIMEOUT, Activate, Activated, Command, Failed, Kept, Post, Ready, Report, Start
from relight.core.sockets import new_secret
from relight.front.launch.child import Child, Loss, failure, freeze

CAUSE_TIMEOUT = 3  # seconds for the loss that an echo is of to show

Answer = list[Kept] | Ready | Activated


class Group:
    def __init__(self, children: list[Child]) -> None:
        self.children = children  # by rank
        self.briefed: float | None = None  # when it was told what to start
        self.ready: Ready | None = None
        self._answers: dict[int, Kept | Ready | Activated] = {}
        self._losses: dict[int, Loss] = {}
        self._reports: list[Report] = []

    def brief(self, start: Start, kept: list[Kept] | None) -> None:
        """All ranks or none, so that no `Post` can overtake a `Start`."""
        if [child.can_take(start) for child in self.children].count(False) == 0:
            secret = new_secret()
            for rank, child in enumerate(self.children):
                seat = replace(child.seat, secret=secret)
                child.link.send(replace(start, kept=kept[rank] if kept else None, seat=seat))
            self.briefed = time.monotonic()

    def send(self, command: Command) -> None:
        for child in self.children if isinstance(command, Activate) else self.children[:1]:
            child.link.send(command)

    def news(self, role: str, timeout: float | None) -> tuple[list[Report], Answer | Loss | None]:
        """Rank 0's reports, and what all have answered or why they are lost. Silence for `timeout` is a loss too."""
        self._listen(role, timeout)
        news: Answer | Loss | None = None
        if self._losses:
            news = self._cause(role, timeout)
        elif len(self._answers) == len(self.children):
            news = self._answer(role)
        elif timeout and self.briefed and not self.ready and time.monotonic() - self.briefed > START_TIMEOUT:
            news = Loss(f"the {role} did not start in {START_TIMEOUT} s")
        reports, self._reports = self._reports, []
        return reports, news

    def kill(self) -> None:
        for child in self.children:
            child.kill()

    def close(self) -> bool:
        """Kill all ranks, and say whether all are really gone. Nothing may be sending or receiving any more."""
        self.kill()
        return [child.close() for child in self.children].count(False) == 0

    def _name(self, role: str, rank: int) -> str:
        return f"rank {rank} of the {role}" if len(self.children) > 1 else f"the {role}"

    def _listen(self, role: str, timeout: float | None) -> None:
        for rank in range(len(self.children)):
            if rank not in self._losses and (loss := self._listen_to(rank, self._name(role, rank), timeout)):
                self._losses[rank] = loss

    def _listen_to(self, rank: int, name: str, timeout: float | None) -> Loss | None:
        child = self.children[rank]
        for _ in range(MAX_UNREAD_REPORTS):
            match news := child.news(name):
                case None:
                    return child.silence(name, timeout, starting=not self.ready) if timeout else None
                case Loss():
                    return news
                case Failed():
                    return failure(news, f" (rank {rank})" if len(self.children) > 1 else "")
                case Post():
                    for other in self.children:
                        if other is not child:
                            other.link.send(news)
                case Report():
                    if rank == 0:
                        self._reports.append(news)
                case _:
                    self._answers[rank] = news
        return None

    def _answer(self, role: str) -> Answer | Loss:
        answers = [self._answers.pop(rank) for rank in range(len(self.children))]
        first = answers[0]
        if any(type(answer) is not type(first) for answer in answers):
            return Loss(f"only some ranks of the {role} found a GPU; choose one kind of device with --device")
        if isinstance(first, Kept):
            return [answer for answer in answers if isinstance(answer, Kept)]
        if isinstance(first, Activated):
            return Activated(all(answer == Activated(weights_intact=True) for answer in answers))
        notices = [notice for answer in answers if isinstance(answer, Ready) for notice in answer.notices]
        self.ready = replace(first, notices=list(dict.fromkeys(notices)))
        for child in self.children:  # one that was ready early may have waited in silence for the others
            child.last_heard = time.monotonic()
        return self.ready

    def _cause(self, role: str, timeout: float | None) -> Loss:
        """One rank's fault makes the others fail or fall silent, and the front may hear of those first."""
        noticed = min(loss.noticed for loss in self._losses.values())
        deadline = time.monotonic() + CAUSE_TIMEOUT
        self._listen(role, timeout)
        while all(loss.echo for loss in self._losses.values()) and time.monotonic() < deadline:
            if not (rest := {rank: child for rank, child in enumerate(self.children) if rank not in self._losses}):
                break
            if frozen := [rank for rank, child in rest.items() if child.frozen()]:
                return dataclasses.replace(freeze(self._name(role, frozen[0])), noticed=noticed)
            wait_for_any([child.link for child in rest.values()], [child.lifeline for child in rest.values()], 0.1)
            self._listen(role, timeout)
        cause = min(self._losses.values(), key=lambda loss: (not loss.from_outside, loss.echo, loss.noticed))
        return dataclasses.replace(cause, noticed=noticed)
