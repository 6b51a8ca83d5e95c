"""The models, and what a network of your own is written with.

To add a model, write its file and add its options to `_Zoo`.
"""

from typing import TYPE_CHECKING, Annotated, Any, get_args

from pydantic import Field, SerializeAsAny, ValidatorFunctionWrapHandler, WrapValidator

from longtail.models.base import NetOptions, Network
from longtail.models.bst import BSTOptions
from longtail.models.custom import CustomOptions
from longtail.models.dbmtl import DBMTLOptions
from longtail.models.dcn import DCNOptions
from longtail.models.dcnv2 import DCNv2Options
from longtail.models.deepfm import DeepFMOptions
from longtail.models.dien import DIENOptions
from longtail.models.din import DINOptions
from longtail.models.dlrm import DLRMOptions
from longtail.models.dssm import DSSMOptions
from longtail.models.esmm import ESMMOptions
from longtail.models.layers import Linear, mlp
from longtail.models.lr import LROptions
from longtail.models.masknet import MaskNetOptions
from longtail.models.mmoe import MMoEOptions
from longtail.models.ple import PLEOptions
from longtail.models.schema import Inputs, Schema
from longtail.models.simple_multitask import SimpleMultiTaskOptions
from longtail.models.wdl import WDLOptions

__all__ = ["Inputs", "Linear", "Network", "Schema", "mlp"]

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


def _or_custom(given: Any, from_the_zoo: ValidatorFunctionWrapHandler) -> Any:
    name = given.get("name") if isinstance(given, dict) else getattr(given, "name", None)
    if isinstance(name, str) and (":" in name or "." in name):
        return CustomOptions.model_validate(given)
    return from_the_zoo(given)


if TYPE_CHECKING:
    ModelOptions = NetOptions
else:
    ModelOptions = SerializeAsAny[
        Annotated[_Zoo, Field(discriminator="name"), WrapValidator(_or_custom)]
    ]
