"""The built-in models. To add one, write its file and add its options to `_Zoo`."""

from typing import TYPE_CHECKING, Annotated, Any, get_args

from pydantic import (
    Field,
    SerializeAsAny,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from longtail.models.base import NetOptions
from longtail.models.custom import CustomOptions
from longtail.models.zoo.bst import BSTOptions
from longtail.models.zoo.dbmtl import DBMTLOptions
from longtail.models.zoo.dcn import DCNOptions
from longtail.models.zoo.dcnv2 import DCNv2Options
from longtail.models.zoo.deepfm import DeepFMOptions
from longtail.models.zoo.dien import DIENOptions
from longtail.models.zoo.din import DINOptions
from longtail.models.zoo.dlrm import DLRMOptions
from longtail.models.zoo.dssm import DSSMOptions
from longtail.models.zoo.esmm import ESMMOptions
from longtail.models.zoo.lr import LROptions
from longtail.models.zoo.masknet import MaskNetOptions
from longtail.models.zoo.mmoe import MMoEOptions
from longtail.models.zoo.ple import PLEOptions
from longtail.models.zoo.sasrec import SASRecOptions
from longtail.models.zoo.simple_multitask import SimpleMultiTaskOptions
from longtail.models.zoo.wdl import WDLOptions

_Zoo = (
    LROptions
    | WDLOptions
    | DeepFMOptions
    | DLRMOptions
    | DCNOptions
    | DCNv2Options
    | MaskNetOptions
    | DINOptions
    | DIENOptions
    | BSTOptions
    | DSSMOptions
    | SimpleMultiTaskOptions
    | ESMMOptions
    | MMoEOptions
    | PLEOptions
    | DBMTLOptions
)
ZOO: dict[str, type[NetOptions]] = {
    options.model_fields["name"].default: options for options in get_args(_Zoo)
}
"""The models that learn from labels."""


def _or_custom(given: Any, from_the_zoo: ValidatorFunctionWrapHandler) -> Any:
    name = given.get("name") if isinstance(given, dict) else getattr(given, "name", None)
    if isinstance(name, str) and (":" in name or "." in name):
        return CustomOptions.model_validate(given)
    return from_the_zoo(given)


if TYPE_CHECKING:
    ModelOptions = NetOptions
else:
    ModelOptions = SerializeAsAny[
        Annotated[_Zoo | SASRecOptions, Field(discriminator="name"), WrapValidator(_or_custom)]
    ]
