"""Everything that a plan is made from."""

from dataclasses import dataclass

from relight.bench.profile.file import Profile
from relight.core.model import ModelSpec
from relight.models import FAMILIES, MTP_TARGETS
from relight.planner.options import PlanOptions
from relight.planner.timing.fit import Fit
from relight.planner.workload import Workload


@dataclass(frozen=True)
class Scenario:
    spec: ModelSpec
    profile: Profile
    fit: Fit
    workload: Workload
    options: PlanOptions
    seed: int = 0

    @property
    def ttft(self) -> float:
        """The limit on the time to the first token, in seconds."""
        return self.options.ttft_ms / 1000

    @property
    def tpot(self) -> float:
        """The limit on the time for each further token, in seconds."""
        return self.options.tpot_ms / 1000

    @property
    def may_draft(self) -> bool:
        """Whether a server of this model may draft by default. Only the weights tell, and a plan has none."""
        return FAMILIES[self.spec.architecture].model_type in MTP_TARGETS

    @property
    def itemsize(self) -> int:
        """The bytes of an activation, and of a weight that is not quantized."""
        return 4 if self.profile.engine.types.startswith("float32") else 2
