"""The flags with which `predict` and `evaluate` hold a model that is larger than memory."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

if TYPE_CHECKING:
    from longtail.serving.stores.tiers import Storage

MemorySize = Annotated[
    str | None,
    Option("--memory", metavar="SIZE", help="For the tables. The other rows go to --spill."),
]
SpillFolder = Annotated[
    str | None,
    Option("--spill", metavar="FOLDER", help="Keep rows in a scratch file here."),
]


def bundle_storage(memory: str | None, spill: str | None) -> "Storage":
    from longtail.data.cache import cache_folder
    from longtail.serving.stores.tiers import storage_from_flags

    return storage_from_flags(memory, spill or (memory and cache_folder()))
