"""Which stages hold each parameter and buffer."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from accel.common.errors import ConfigurationError
from accel.parallel.pipeline.program import Variant


class Placement:
    """Follows the example batch's graph: a stage holds what its chunks use there."""

    def __init__(self, example: Variant, parameters: Iterable[str], num_stages: int) -> None:
        self._num_stages = num_stages

        users: dict[str, set[int]] = defaultdict(set)
        for stage, name in self._uses(example):
            users[name].add(stage)

        last_stage = num_stages - 1  # keeps what no stage uses
        self.holders = {name: tuple(sorted(users.pop(name, {last_stage}))) for name in parameters}
        """The stages of each parameter. A tied one has several, and the first of them saves it."""
        self.buffer_stages = {name: min(stages) for name, stages in users.items()}
        """Every rank keeps every buffer, but only this stage's copy is up to date. For one not listed, the first's."""

    @property
    def ties(self) -> list[tuple[int, ...]]:
        """Each set of stages that have a parameter in common."""
        return sorted({stages for stages in self.holders.values() if len(stages) > 1})

    def keeper(self, name: str) -> int:
        """The stage whose copy of a parameter or a buffer is saved, and lent to others."""
        return self.holders[name][0] if name in self.holders else self.buffer_stages.get(name, 0)

    def strays(self, variant: Variant) -> list[str]:
        """The parameters that another batch's graph uses in a stage that doesn't hold them."""
        uses = self._uses(variant)
        return [name for stage, name in uses if name in self.holders and stage not in self.holders[name]]

    def stray_updates(self, variants: Sequence[Variant]) -> dict[str, int]:
        """The buffers that a step's graphs update in another stage than the one that keeps them, with that stage."""
        written = {name for variant in variants for name in variant.graph.written_state}
        if not written:
            return {}
        users: dict[str, set[int]] = defaultdict(set)
        for variant in variants:
            for stage, name in self._uses(variant):
                if name in written:
                    users[name].add(stage)

        strays = {}
        for name, stages in users.items():
            if len(stages.union(self.holders.get(name, ()))) > 1:
                raise ConfigurationError(
                    f"This step's batches update '{name}' in one stage and need it in another. "
                    "Set split_points so that all its uses are in one stage, or choose another backend."
                )
            [stage] = stages
            if name not in self.holders and stage != self.keeper(name):
                strays[name] = stage
        return strays

    def _uses(self, variant: Variant) -> Iterator[tuple[int, str]]:
        for chunk, names in enumerate(variant.state_names):
            for name in names:
                yield chunk % self._num_stages, name
