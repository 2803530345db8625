"""The simulation with a keeper: the real sealer, headers and adoption, over a model of the checksums."""

import numpy as np
from msgspec.structs import replace

from relight.engine.kv.adoption import Verified, adopt
from relight.engine.kv.headers import HEADER_BYTES, Headers, HeaderTable
from relight.engine.kv.pool import SCRATCH_PAGE
from tests.support.simulation import Simulation


class KeptSimulation(Simulation):
    def __init__(self, **sizes):
        super().__init__(**sizes)
        shapes = [(1 + count, self.config.spans_per_block) for count in (self.num_pages, self.num_host_pages)]
        self.header_bytes = [np.zeros((*shape, HEADER_BYTES), np.uint8) for shape in shapes]
        self.headers = Headers(*(HeaderTable(each, np.zeros(len(each), np.int64)) for each in self.header_bytes))
        self.sums, self.host_sums = {}, {}  # by page, and then by span
        self.aborted = set()
        self.start_engine(self.headers)

    def checksum(self, page, span):
        size = self.config.span
        slots = ["state"] if page.keys() == {"state"} else range(span * size, (span + 1) * size)
        return hash((span, *(page.get(slot) for slot in slots))) >> 2

    def run(self, step):
        for kind, source, target in step.kv.copies + step.kv.saves_ahead:
            if kind == "save":
                self.host_sums[target] = dict(self.sums.get(source, {}))
        results = super().run(step)
        for _, pages, serial, start, stop in step.kv.completed:
            for number, page in enumerate(pages):
                for span in range(start, stop):
                    total = serial + number + self.checksum(self.pages.get(page, {}), span)
                    self.sums.setdefault(page, {})[span] = total
        return results

    def verify(self, pages, sums):
        found = []
        for page in sorted(sums.keys() - {SCRATCH_PAGE}):
            own, spans = sums[page], range(self.config.spans_per_block)
            serials = [own.get(span, 0) - self.checksum(pages.get(page, {}), span) for span in spans]
            found.append((page, serials[0], next((span for span in spans if serials[span] != serials[0]), len(spans))))
        return Verified(*np.array(found, np.int64).reshape(-1, 3).T)

    def damage(self, rng):
        """Swap, zero or overwrite two of the pages, checksums or headers of one tier."""
        tier = rng.randrange(2)
        pages, sums, headers = (self.pages, self.host)[tier], (self.sums, self.host_sums)[tier], self.header_bytes[tier]
        one, other = rng.randrange(len(headers)), rng.randrange(len(headers))
        for table in pages, sums:
            if rng.random() < 0.5:
                table[one], table[other] = table.get(other, {}), rng.choice([{}, dict(table.get(one, {}))])
        if rng.random() < 0.5:
            headers[[one, other]] = headers[[other, rng.choice([one, other])]]
        if rng.random() < 0.5:
            headers[one, :, rng.randrange(HEADER_BYTES)] ^= 1
        self.headers[tier].standing[one] = rng.randrange(-5, 100)

    def crash(self, *, loses_report=False):
        """Start the next engine on what this one leaves, and submit the unfinished records to it."""
        if loses_report and self.steps_in_flight:
            self.scheduler.commit(*self.steps_in_flight.popleft())
        self.steps_in_flight.clear()
        self.table, self.state_pages = {}, {}
        self.start_engine(self.headers)
        adopt(self.cache.pool, self.config, self.headers.device, self.verify(self.pages, self.sums))
        adopt(self.cache.host.pool, self.config, self.headers.host, self.verify(self.host, self.host_sums))
        for number, each in self.records.items():
            if number not in self.finished and number not in self.aborted:
                received = {"output": list(self.outputs[number]), "num_prompt_logprobs": len(self.scored[number])}
                self.scheduler.submit(replace(each, **received))
