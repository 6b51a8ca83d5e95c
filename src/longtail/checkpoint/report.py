from dataclasses import dataclass, field
from typing import Any


@dataclass
class LoadReport:
    """What `lt.load` did with each table, dense entry and optimizer.

    Attributes:
        version: The version that was loaded.
        extra: What was passed to `lt.save` as `extra`.
        loaded: Those that now have their saved state.
        new: Those that the checkpoint had nothing for, which are as they were.
        skipped: Those that the checkpoint has but were not loaded, each with the reason.
    """

    version: int
    extra: Any = None
    loaded: list[str] = field(default_factory=list)
    new: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def differences(self) -> list[str]:
        new = [f"{name}: not in the checkpoint" for name in self.new if name not in self.skipped]
        return [*(f"{name}: {reason}" for name, reason in self.skipped.items()), *new]

    def __str__(self) -> str:
        counts = f"{len(self.loaded)} loaded, {len(self.new)} new, {len(self.skipped)} skipped"
        return "\n  ".join([f"version {self.version}: {counts}", *self.differences()])
