"""A rank other than the first: it makes the same copies and forward passes as rank 0, on its own shard."""

import time
from typing import NoReturn

import torch

from relight.core.link import Link
from relight.core.messages import Activate, Activated, Command, Event, Load, Report
from relight.engine.errors import StepTooLargeError, is_out_of_memory
from relight.engine.runner.commands import (
    CaptureGraphs,
    CommandReceiver,
    ComputeLogits,
    EndWarmUp,
    RunHead,
    RunStep,
    WorkerCommand,
)
from relight.engine.runner.head_forward import HeadForward
from relight.engine.runner.inspection import Inspection
from relight.engine.runner.shard_runner import ShardRunner


class Worker:
    def __init__(self, shard: ShardRunner, commands: CommandReceiver, inspection: Inspection) -> None:
        self._shard = shard
        self._commands = commands
        self._inspection = inspection
        self._num_tokens = 0  # in the step under way

    def warm_up(self) -> None:
        """Take part in rank 0's warm-up. The front's time limit on a start is the limit on this."""
        command = None
        while not isinstance(command, EndWarmUp):
            self._execute(command)
            command = self._commands.receive(60)

    def serve(self, link: Link[Event, Command], heartbeat: float) -> NoReturn:
        """Wait as a standby until the front activates this engine, and then execute rank 0's commands."""
        beat = Report([], Load())
        while not isinstance(command := link.receive(heartbeat), Activate):
            link.send(beat)
        self._inspection.begin(command)
        weights_intact = self._inspection.check_weights()
        link.send(Activated(weights_intact()))
        while True:
            due = time.monotonic() + heartbeat
            while (left := due - time.monotonic()) > 0:
                self._inspection.poll()
                self._execute(self._commands.receive(left))
            link.send(beat)

    @property
    def _head(self) -> HeadForward:
        assert self._shard.head, "rank 0 has a draft head only if its peers do"
        return self._shard.head

    def _execute(self, command: WorkerCommand | None) -> None:
        try:
            match command:
                case RunStep():
                    self._run_step(command)
                case RunHead(host_input, num_carried):
                    self._head.run_pass(host_input, num_carried)
                case ComputeLogits(count, of_head):
                    forward = self._head if of_head else self._shard.forward
                    model = forward.model
                    hidden = torch.empty(count, model.output_size, dtype=model.dtype, device=model.device)
                    forward.compute_logits(hidden)
                case CaptureGraphs(limits, of_head):
                    (self._head if of_head else self._shard.forward).capture_graphs(limits)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise StepTooLargeError(self._num_tokens) from error
            raise

    def _run_step(self, command: RunStep) -> None:
        self._num_tokens = command.host_input.num_tokens if command.host_input else 0
        ops, host = command.kv, self._shard.host
        host.grow(command.num_host_pages)
        # A page that is restored was saved before, so the host has it.
        host.wait_for(max((copy.target for copy in ops.copies + ops.saves_ahead if copy.kind == "save"), default=0))
        self._shard.prepare_cache(ops)
        self._shard.run_model(command)
        host.save_ahead(ops.saves_ahead)
